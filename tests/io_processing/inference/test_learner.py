"""Layouts that the random templates lack, and templates of which nothing must be learned."""

import pytest

from io_processing import OutputFormat, TagError, Vocabulary
from io_processing.formats import ThinkTags
from io_processing.grammar.demand import Demand, Markup, build
from tests.io_processing.grammar.engine import allowed
from tests.io_processing.inference.invented import (
    ARGUMENTS,
    CALLS,
    END,
    NAME,
    TOOLS,
    VALUE,
    Speaker,
    chat,
    each_argument,
    each_call,
    said,
)

ENVELOPE = said("{") + f'"tool": "{NAME}", "with": {ARGUMENTS}' + said("}")
TAGGED = each_call(f"<go>{ENVELOPE}</go>")
THOUGHT = "{{ m.reasoning_content }}"


def xml(value=VALUE, argument="<arg key='{{ k }}'>VALUE</arg>"):
    return each_call(f"<go to='{NAME}'>{each_argument(argument.replace('VALUE', value))}</go>")


LAYOUTS = {
    "bare": each_call(ENVELOPE, "\n"),
    "fenced array": said("Calls:\n```json\n[") + each_call(ENVELOPE, ",\n") + said("]\n```"),
    "tags that run together": each_call(f"@@call {NAME} {ARGUMENTS}@@done"),
    "name in a tag of its own": each_call(f"<go>\n<fn>{NAME}</fn>\n<in>{ARGUMENTS}</in>\n</go>"),
    "name twice": each_call(f"<go>{NAME}<in>{ENVELOPE}</go>"),
    "wrapped envelope": each_call("<go>" + said('{"function": ') + ENVELOPE + said("}") + "</go>"),
    "arguments as a string": each_call(f"<go>{ENVELOPE.replace('tojson', 'tojson | tojson')}</go>"),
    "python, a block each": each_call(f"<go>{NAME}({each_argument('{{ k }}={{ v | tojson }}', ', ')})</go>"),
    "values in Python's spelling": xml("{{ v }}"),
    "cdata": xml("{% if v is string and '<' in v %}<![CDATA[{{ v }}]]>{% else %}" + VALUE + "{% endif %}"),
}


@pytest.mark.parametrize("calls", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_is_learned(calls):
    speaker = Speaker(chat(calls))
    reply = speaker.read(speaker.write(calls=CALLS))
    assert (speaker.format.tool_parser, reply.content, reply.values) == ("inferred", "", CALLS)


def test_objects_with_a_quote_tag_are_learned():
    value = (
        "{% macro show(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}"
        "{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
        "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    )
    speaker = Speaker(value + chat(each_call(f"<go>call:{NAME}{{{{ show(c.function.arguments) }}}}</go>")))
    assert (speaker.format.family.syntax.quote, speaker.read(speaker.write(calls=CALLS)).values) == ("<q>", CALLS)


UNREADABLE = {
    "escaped values": xml(f"{{% filter e %}}{VALUE}{{% endfilter %}}"),
    "keys as tags": xml(argument="<{{ k }}>VALUE</{{ k }}>"),
    "flattened values": xml("{{ v | join(' ') if v is iterable and v is not string else v }}"),
    "one line for a value": xml(f"{{% filter replace('\\n', ' ') %}}{VALUE}{{% endfilter %}}"),
    "another form without arguments": each_call(
        f"{{% if c.function.arguments %}}<go>{ENVELOPE}</go>{{% else %}}<do {NAME}/>{{% endif %}}"
    ),
    "a changed name": each_call(f"<go>{ENVELOPE.replace('.name', '''.name.replace('-', '_')''')}</go>"),
    "an everyday word for a tag": each_call(f"Action: {NAME} {ARGUMENTS}", "\n"),
    "any object would be a call": each_call(said("{") + f'"{NAME}": {ARGUMENTS}' + said("}")),
}


@pytest.mark.parametrize("calls", UNREADABLE.values(), ids=UNREADABLE)
def test_what_does_not_make_the_round_trip_gets_the_built_in_prompt(calls):
    tools, _ = Speaker(chat(calls)).verdicts
    assert (tools.parser, tools.built_in_tools) == ("hermes3", True)


def test_a_call_in_a_message_of_its_own_is_learned_only_if_generation_gets_that_far():
    source, tokens = chat(f"<|next|>\ncall<|body|>\n{each_call(ENVELOPE)}"), ("<|next|>\n", "<|body|>\n")
    speaker = Speaker(source, tokens)
    assert speaker.read(speaker.write("Wait.", calls=CALLS)).values == CALLS
    assert Speaker(source, tokens, ends=(END, tokens[0])).verdicts[0].built_in_tools


def test_a_token_that_ends_only_a_turn_with_calls_stops_generation():
    speaker = Speaker(chat(each_call(f"<go to='{NAME}'>{ARGUMENTS}</go>") + "<|wait|>"), ("<|wait|>",))
    assert speaker.vocabulary.control_tokens["<|wait|>"] in speaker.format.end_tokens


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize(("start", "tokens"), [("<go>", ("<go>",)), ("<|in|>go<|then|>", ("<|in|>", "<|then|>"))])
def test_a_learned_tag_counts_only_as_its_tokens(kind, start, tokens):
    speaker = Speaker(chat(each_call(f"{start}{NAME}:{ARGUMENTS}")), **{kind: tokens})
    text = speaker.write(calls=CALLS)
    assert speaker.read(text).values == CALLS
    assert (speaker.read(text, spelled=True).content, speaker.read(text, spelled=True).calls) == (text, [])
    with pytest.raises(TagError, match="must be a single special token"):
        OutputFormat(Vocabulary.of_bytes([]), speaker.format.family, None)


@pytest.mark.parametrize(("kind", "content"), [("special", "a go b "), ("added", "a <|in|>go b <|in|>")])
@pytest.mark.parametrize("guided", [False, True])
def test_a_token_outside_its_tag_is_what_it_would_be_without_that_tag(kind, content, guided):
    speaker = Speaker(chat(each_call(f"<|in|>go<|then|>{NAME}:{ARGUMENTS}")), **{kind: ("<|in|>", "<|then|>")})
    assert speaker.read("a <|in|>go b <|in|>", guided=guided).content == content


def test_a_wrapper_of_answers_is_text_inside_an_argument():
    speaker, calls = Speaker(chat(xml(), answer="<say>{{ m.content }}</say>")), [("edit.file", {"text": "<say>"})]
    reply = speaker.read(speaker.write("Wait.", calls=calls))
    assert (reply.content, reply.values) == ("Wait.", calls)


@pytest.mark.parametrize(
    ("parts", "tags"),
    [
        ({"thought": THOUGHT + "[FINAL ANSWER]", "cue": "Let me see:\n"}, ("Let me see:", "[FINAL ANSWER]")),
        ({"answer": "{{ m.content.split('</hmm>')[-1] }}"}, ("<hmm>", "</hmm>")),
        ({"thought": f"{{% if enable_thinking %}}<hmm>{THOUGHT}</hmm>{{% endif %}}"}, ("<hmm>", "</hmm>")),
        ({"thought": f"<hmm>{THOUGHT}</hmm>{{# <think> #}}"}, ("<hmm>", "</hmm>")),
    ],
)
def test_reasoning_tags_are_learned(parts, tags):
    speaker = Speaker(chat(TAGGED, **parts))
    assert speaker.format.think_tags == ThinkTags(*tags)
    reply = speaker.read(("" if "cue" in parts else tags[0]) + f"Well.{tags[1]}Yes.")
    assert (reply.reasoning, reply.content) == ("Well.", "Yes.")


@pytest.mark.parametrize(
    "parts",
    [
        {"thought": THOUGHT + "<text>"},  # every answer would be taken for reasoning
        {"thought": f"Thought: {THOUGHT}\nAnswer: "},
        {"thought": f"<hmm>{THOUGHT}{END}"},
        {"answer": "{{ m.content.replace('</b>', '') }}"},
    ],
)
def test_no_reasoning_tags_are_made_up(parts):
    assert Speaker(chat(TAGGED, **parts)).verdicts[1].parser is None


def test_known_reasoning_tags_keep_their_name():
    assert Speaker(chat(TAGGED, thought=f"<think>{THOUGHT}</think>")).verdicts[1].parser == "qwen3"


def test_a_grammar_lets_an_answer_begin_with_the_token_that_opens_a_call():
    source = chat(each_call(f"<|say|>{NAME}<|json|>{ARGUMENTS}"), answer="<|say|><|text|>{{ m.content }}")
    speaker = Speaker(source, ("<|say|>", "<|json|>", "<|text|>"))
    good = [speaker.write("Yes."), speaker.write("Wait.", calls=CALLS)]
    grammar = build(Demand(Markup.of(speaker.format, speaker.prompt.handover), TOOLS)).text
    assert allowed(grammar, [*good, speaker.write(calls=[("unlisted", {})])]) == good
    assert (speaker.read(good[1], guided=True).content, speaker.read(good[1], guided=True).values) == ("Wait.", CALLS)
