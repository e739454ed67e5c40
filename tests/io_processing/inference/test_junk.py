"""Templates that are littered with random scraps. For a long fuzz run, set FUZZ_EXAMPLES to some thousands."""

from hypothesis import given
from hypothesis import strategies as st

from tests.io_processing.inference.invented import (
    ARGUMENTS,
    CALLS,
    END,
    NAME,
    VALUE,
    Speaker,
    chat,
    each_argument,
    each_call,
    said,
)
from tests.support.fuzzing import fuzzed

TOKENS = ("<|t|>", "<|u|>")
SCRAPS = [*TOKENS, END, *'\n "{}[]:,=()\\<>', "<a>", "</a>", "[X]", "```", "json", "call", '<f n="', '">', "{}", "{id}"]


def template_from(random):
    """Calls in sound markup, with scraps in a few of its joints. Of pure junk, hardly a format is ever learned."""

    def junk():
        return said("".join(random.choices(SCRAPS, k=random.randint(1, 2))) if random.random() < density else "")

    def tagged(tags, inside):
        return junk() + said(tags[0]) + junk() + inside + junk() + said(tags[1]) + junk()

    density = random.choice([0.05, 0.1, 0.2, 1])
    one_by_one = each_argument(tagged(("<k>", "</k>"), "{{k}}") + tagged(("<v>", "</v>"), VALUE))
    enveloped = said("{") + f'"q": "{NAME}", "w": {ARGUMENTS}' + said("}")
    parts = random.choice([[NAME, ARGUMENTS], [NAME, one_by_one], [enveloped], [NAME, enveloped]])
    parts += ["{{c.id}}"] * (random.random() < density)
    if random.random() < density:
        random.shuffle(parts)
    call = tagged(random.choice([TOKENS, ("<c>", "</c>"), ("", "")]), "".join(part + junk() for part in parts))
    calls = tagged(random.choice([("[B]", "[/B]"), ("", "")]), each_call(call, random.choice(["", "\n", ","])))
    thought, answer = (junk() + field + junk() for field in ("{{m.reasoning_content}}", "{{m.content}}"))
    return chat(calls, thought=thought, answer=answer)


def test_a_format_is_learned_only_if_it_reads_what_the_template_writes():
    learned = []

    @fuzzed(80)
    @given(st.randoms(use_true_random=True).map(template_from))
    def check(template):
        speaker = Speaker(template, TOKENS)
        learned.append(speaker.format.tool_parser == "inferred")
        if learned[-1]:
            assert speaker.read(speaker.write(calls=CALLS)).values == CALLS
        else:
            assert (speaker.format.tool_parser, speaker.verdicts[0].built_in_tools) == ("hermes3", True)

    check()
    assert 0.1 < sum(learned) / len(learned) < 0.9, "the templates no longer try both outcomes"
