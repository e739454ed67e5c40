"""Templates made of random scraps. For a long fuzz run, set FUZZ_EXAMPLES to some thousands."""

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
junk = st.lists(st.sampled_from(SCRAPS), max_size=2).map(lambda scraps: said("".join(scraps)))


@st.composite
def templates(draw):
    one_by_one = each_argument(draw(junk) + "{{k}}" + draw(junk) + VALUE + draw(junk))
    enveloped = said("{") + f'"q": "{NAME}", "w": {ARGUMENTS}' + said("}")
    parts = [NAME, draw(st.sampled_from([ARGUMENTS, one_by_one, enveloped])), *["{{c.id}}"] * draw(st.booleans())]
    call = draw(junk) + "".join(part + draw(junk) for part in draw(st.permutations(parts)))
    calls = draw(junk) + each_call(call, draw(st.sampled_from(["", "\n", ","]))) + draw(junk)
    thought, answer = (draw(junk) + field + draw(junk) for field in ("{{m.reasoning_content}}", "{{m.content}}"))
    return chat(calls, thought=thought, answer=answer)


@fuzzed(40)
@given(templates())
def test_a_format_is_learned_only_if_it_reads_what_the_template_writes(template):
    speaker = Speaker(template, TOKENS)
    if speaker.format.tool_parser == "inferred":
        assert speaker.read(speaker.write(calls=CALLS)).values == CALLS
