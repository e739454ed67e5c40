"""Grammar and parser agree: what a family writes is allowed, and a call that the parser would find fits its schema."""

import json

import pytest

from io_processing import OutputParser, Tool
from io_processing.formats import FAMILIES
from io_processing.grammar.demand import Demand, Markup, build
from io_processing.output.handover import read_handover
from tests.io_processing.grammar.engine import allowed
from tests.io_processing.output.replies import CASES, Model, Reply, spelled, write_calls

PLAN = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1},
        "days": {"type": "integer", "maximum": 14},
        "code": {"type": ["string", "null"], "pattern": "^[A-Z]{3}$"},
        "extras": {"type": "object", "properties": {"pets": {"type": "array", "items": {"enum": ["cat", True]}}}},
    },
    "required": ["city", "days"],
}
TWO_TOOLS = [Tool("plan-trip", parameters=PLAN, strict=True), Tool("get_time", strict=True)]
GOOD = {"days": 3, "city": "<b>'Tromsø'</b> \"é\"\n", "extras": {"pets": ["cat", True]}, "code": "TOS"}
CALL, TIME = ("plan-trip", GOOD), ("get_time", {})
BAD_CALLS = [
    ("plan-trip", GOOD | {"days": 15}),
    ("plan-trip", GOOD | {"code": "TOSS"}),
    ("plan-trip", GOOD | {"city": ""}),
    ("plan-trip", {"city": "Oslo"}),
    ("get_time", {"zone": 1}),
    ("get_date", {}),
]
JSON_OBJECT = {"type": "json_object"}


def grammar(model, tools=TWO_TOOLS, prompt="", **demands):
    markup = Markup.of(model.format, read_handover(model.format, model.encode(prompt)))
    return build(Demand(markup, tools, **demands)).text


def read(model, text, tools=TWO_TOOLS, prompt=""):
    parser = OutputParser(model.format, model.encode(prompt), tools, guided=True)
    return Reply.of([*parser.feed([*model.encode(text), model.eos]), *parser.finish(cut=False)])


@pytest.mark.parametrize("family", FAMILIES)
def test_only_valid_calls_are_allowed(family):
    model = Model(family)
    channels = model.format.channels

    def write(*calls):
        return spelled(write_calls(model, calls))

    prose = (channels.content_header + channels.message if channels else "") + "[It](x) is {noon}."
    good = [write(CALL), write(TIME, CALL)]
    bad = [*map(write, BAD_CALLS), write(TIME, BAD_CALLS[0])]
    assert allowed(grammar(model), [prose, *good, *bad]) == [prose, *good]
    assert read(model, good[1]).values == [TIME, CALL]
    assert allowed(grammar(model, must_call=True, several_calls=False), [prose, *good, bad[0]]) == good[:1]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_recorded_reply_gets_a_call_past_the_grammar(family):
    """The recorded replies drift in every way that the parser forgives, and none calls the one tool offered here."""
    cases = [case for case in CASES if case["tool_parser"] == family]
    model, tools = Model(family), [Tool("unheard_of", strict=True)]
    texts = [spelled(case["output"]) for case in cases]
    assert any(read(model, text, tools).calls for text in texts)
    assert not [text for text in allowed(grammar(model, tools), texts) if read(model, text, tools).calls]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes3", 'Checking.\n<tool_call>[\n    {"name": "get_time", "arguments": {}}\n]</tool_call> Done.'),
        ("hermes3", "<tool_call>[]</tool_call>"),
        ("llama3", '<|python_tag|>{"type": "function", "name": "get_time", "parameters": {}}'),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("llama3", 'The key is "parameters".'),
        ("mistral", '[{"name": "get_time", "arguments": {}}]'),
        ("phi4", "Import functools first."),
        ("devstral", "[TOOL_CALLS]get_time[CALL_ID]Tt71mmB04[ARGS]{}"),
        ("qwen3coder", "<function=get_time>\n</function>\n</tool_call>"),
        ("pythonic", '[plan-trip(city="Oslo", days=1, code=None)]'),
        ("gptoss", " to=functions.get_time<|channel|>commentary json<|message|>{}<|call|>"),
        ("gptoss", "<|channel|>commentary<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi."),
    ],
)
def test_other_forms_that_models_write_are_allowed(family, text):
    assert allowed(grammar(Model(family)), [text]) == [text]


def test_required_allows_several_calls_and_no_prose():
    call = '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
    texts = [f"{call}\n{call}", f"Hm. {call}", f"{call} Hm.", "<tool_call>[]</tool_call>"]
    assert allowed(grammar(Model("hermes3"), must_call=True), texts) == texts[:1]


def test_a_tool_with_many_parameters_takes_optional_ones_anywhere():
    def texts(*orders):
        return [f"[TOOL_CALLS]f[ARGS]{json.dumps(dict.fromkeys(order, 1))}" for order in orders]

    for required, good, bad in [("ab", ["fbca", "ab"], ["fb", "abz"]), ("abcde", ["afbcde"], ["abcd"])]:
        tool = Tool("f", parameters={"properties": {name: {} for name in "abcdef"}, "required": list(required)})
        assert allowed(grammar(Model("devstral"), [tool]), texts(*good, *bad)) == texts(*good)


@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        ("", ["<think>\n{a}\n</think>\n\n{}", "{}"], ["<think>{}", "<think></think>a", "a</think>{}"]),
        ("⟦<think>⟧\n", ["{a} <</think>\n{}"], ["{}", "a</think>b</think>{}"]),
        ("⟦<think>⟧\n\n⟦</think>⟧\n\n", ["{}"], ["<think>a</think>{}"]),
    ],
    ids=["the model opens it", "the prompt opens it", "the prompt closes it"],
)
def test_reasoning_comes_first(prompt, good, bad):
    model = Model("hermes3", "qwen3")
    assert allowed(grammar(model, [], prompt, response_format=JSON_OBJECT), good + bad) == good
    assert {read(model, text, [], prompt).content for text in good} == {"{}"}


def test_reasoning_hides_no_bare_call():
    good, bad = (f'<think>Hm.</think>{{"name": "{name}", "parameters": {{}}}}' for name in ("get_time", "get_date"))
    assert allowed(grammar(Model("llama3", "qwen3")), [good, bad]) == [good]


@pytest.mark.parametrize("prompt", ["", "⟦<|start|>⟧assistant⟦<|channel|>⟧analysis⟦<|message|>⟧So"])
def test_a_response_format_goes_into_the_final_channel(prompt):
    thoughts = ("" if prompt else "<|channel|>analysis<|message|>") + "Hm.<|end|><|start|>assistant"
    texts = [f"{thoughts}<|channel|>final<|message|>{answer}" for answer in ("{}", "Hi.")]
    assert allowed(grammar(Model("gptoss", "gptoss"), [], prompt, response_format=JSON_OBJECT), texts) == texts[:1]


def test_with_tools_and_a_response_format_the_reply_is_one_or_the_other():
    model = Model("devstral")
    call, *others = texts = ["[TOOL_CALLS]get_time[ARGS]{}", "{}", "Hi.", "{}[TOOL_CALLS]get_time[ARGS]{}"]
    assert allowed(grammar(model, response_format=JSON_OBJECT), texts) == [call, others[0]]
    assert allowed(grammar(model, response_format=JSON_OBJECT, must_call=True), texts) == [call]
