"""Arguments in pieces. For a long fuzz run, set FUZZ_EXAMPLES to some thousands."""

import json
from dataclasses import dataclass, replace

import jiter
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.utils.json import parse_partial_json

from io_processing import ArgumentsPiece, CallAbandoned, CallStart, PiecewiseParser, Tool, ToolCall
from io_processing.formats import FAMILIES
from io_processing.syntaxes import JsonEnvelope, NameJson
from tests.io_processing.output.replies import CASES, TOOLS, Model, Reply, write_calls
from tests.io_processing.output.test_properties import calls_for, each_family, reasoner, sizes, soups_for, tool_for
from tests.support.fuzzing import fuzzed

many = fuzzed(3)
FILE = 'import re\n\ndef f(x):\n\treturn "<b>é🌧</b>" + re.sub("\\d", \'\', x[0])\n' * 4 + "# the end"


@dataclass
class Sent:
    """A call as a client has it."""

    name: str
    pieces: list
    whole: ToolCall | None = None

    @property
    def text(self):
        return "".join(self.pieces)


def streamed(model, output, *, cut=False, sizes=(3,), repeats_keys=False, **options):
    """The calls that started. Checks what must hold for any reply."""
    parser = model.parser(kind=PiecewiseParser, **options)
    events = [event for token in model.encode(output, sizes) for event in parser.feed([token])]
    events += parser.finish(cut=cut)
    assert Reply.of(events) == model.reply(output, cut=cut, **options)

    calls, start = [], None
    for event in events:
        assert bool(start) == isinstance(event, ArgumentsPiece | ToolCall | CallAbandoned)
        match event:
            case CallStart(name):
                calls.append(Sent(name, []))
                start = event
            case ArgumentsPiece(text):
                assert text and not is_json(calls[-1].text)
                jiter.from_json((calls[-1].text or "{").replace("\\ud", "\\u0").encode(), partial_mode=True)
                calls[-1].pieces.append(text)
            case ToolCall(name, arguments, call_id):
                assert (name, call_id) == (start.name, start.id)
                assert json.loads(calls[-1].text) == json.loads(arguments)
                assert calls[-1].text == arguments or (repeats_keys and has_repeated_key(calls[-1].text))
                calls[-1].whole, start = event, None
            case CallAbandoned():
                assert_unreadable(calls[-1].text)
                start = None
    assert not start
    return calls


def is_json(text):
    try:
        return json.loads(text) is not None
    except ValueError:
        return False


def has_repeated_key(text):
    keys = json.loads(text, object_pairs_hook=lambda pairs: [key for key, _ in pairs])
    return len(set(keys)) < len(keys)


def assert_unreadable(text):
    """Even to the readers that complete partial JSON: that of OpenAI's and Anthropic's SDKs, and LangChain's."""
    assert parse_partial_json(text) is None
    for mode in ("off", "on", "trailing-strings"):
        with pytest.raises(ValueError):
            jiter.from_json(text.encode(), partial_mode=mode)


def test_every_labelled_reply():
    for case in CASES:
        model, tools = Model(case["tool_parser"], case["reasoning_parser"]), [TOOLS[name] for name in case["tools"]]
        cut = case["end"] == "length"
        calls = streamed(model, case["output"], cut=cut, sizes=[1], prompt=case["prompt_tail"], tools=tools)
        is_sound = not cut and "content_contains" not in case["expect"] and not case["expect"].get("content")
        assert all(call.whole for call in calls) or not is_sound, case["id"]


@each_family
@pytest.mark.parametrize("schema", [{"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}, {}])
def test_a_file_is_sent_as_it_is_written(family, schema):
    model, arguments = Model(family), {"path": "a.py", "modes": [6, {"x": None}, {}], "content": FILE}
    tool = Tool("write_file", parameters={"properties": {"content": schema}})
    output = write_calls(model, [("write_file", arguments)])
    parser = model.parser(kind=PiecewiseParser, tools=[tool])
    start, piece = parser.feed(model.encode(output.partition(" end")[0]))
    assert start.name == "write_file"
    assert piece.text == json.dumps(arguments, ensure_ascii=False).removesuffix(' end"}')


@each_family
def test_a_call_that_is_cut_anywhere_never_looks_complete(family):
    model = Model(family)
    output = write_calls(model, [("create_event", {"title": "a\n", "when": {"at": [1]}})])
    ids, ends = model.encode(output, [2]), set()
    for length in range(len(ids) + 1):
        parser = model.parser(kind=PiecewiseParser)
        events = parser.feed(ids[:length]) + parser.finish(cut=True)
        ends.add(tuple(type(event) for event in events if isinstance(event, CallStart | CallAbandoned | ToolCall)))
        if CallAbandoned() in events:
            assert_unreadable("".join(event.text for event in events if isinstance(event, ArgumentsPiece)))
    assert ends == {(), (CallStart, CallAbandoned), (CallStart, ToolCall)}


@each_family
def test_any_written_call_arrives_in_pieces(family):
    model = Model(family)

    @many
    @given(calls_for(model), sizes, st.booleans())
    def check(calls, sizes, is_typed):
        tools = [tool_for(*call) if is_typed else Tool(call[0]) for call in calls]
        sent = streamed(model, write_calls(model, calls), sizes=sizes, tools=tools)
        assert [call.whole.name for call in sent] == [name for name, _ in calls]

    check()


@each_family
def test_soup(family):
    model = Model(family, reasoner(family))

    @many
    @given(soups_for(model, family), sizes, st.booleans(), st.booleans())
    def check(soup, sizes, cut, guided):
        streamed(model, soup, sizes=sizes, cut=cut, guided=guided, repeats_keys=True)

    check()


ESCAPES = [f"\\{rest}" for rest in (*"\\\"'abdfnrtux0/ \n", "r\\n", "x64", "u00e9", "ud83c", "udf27", "N{BELL}")]
MARKUP = ["\n", " ", "a", "1", '"', "[", "]", "]]>", "<![CDATA[", "null", "</", ">", "</content>", "</paramter>"]


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        *((family, [*ESCAPES, *"aC:: .é", "C:", "x y"]) for family in ("hermes3", "lfm2")),
        *((family, MARKUP) for family in ("qwen3coder", "minicpm5", "glm45")),
    ],
)
def test_no_repair_of_a_string_changes_what_was_sent_of_it(family, parts):
    model = Model(family)
    written = write_calls(model, [("f", {"content": "WORD"})])
    unclosed = written.replace("WORD\n</parameter>", "WORD")
    types = st.sampled_from([None, "string", "array", ["string", "null"], ["string", "number"]])

    @fuzzed(30)
    @given(st.lists(st.sampled_from(parts)).map("".join), st.sampled_from([written, unclosed]), types, sizes)
    def check(word, frame, kind, sizes):
        tool = Tool("f", parameters={"properties": {"content": {"type": kind}}})
        streamed(model, frame.replace("WORD", word), sizes=sizes, tools=[tool])

    check()


def devstral(arguments, name="write_file", **options):
    return streamed(Model("devstral"), f"⟦[TOOL_CALLS]⟧{name}⟦[ARGS]⟧{arguments}", sizes=[1], **options)


@pytest.mark.parametrize(
    ("arguments", "last_piece"),
    [
        ("{'path': 'a', 'n': (1, 2), 'ok': True,}", "}"),
        (r'{"content": "x = 1\nrule = \d+\n"}', "}"),
        (r'{"content": "dir C:\temp\data", "path": "a"}', "}"),
        ('{"path": "a", "modes": {1, 2}, "content": "b"}', ', "modes": [1, 2], "content": "b"}'),
        ('{"name": "write_file", "arguments": {"path": "a"}}', '"path": "a"}'),
        ('{"args": {"path": "a"}, "name": "write_file"}', '"path": "a"}'),
        (r'"{\"path\": \"a\"}"', '{"path": "a"}'),
        ('{"path": "a", "path": "a", "content": "b"}', ', "content": "b"}'),
    ],
)
def test_what_cannot_be_foreseen_waits_for_the_end_of_the_call(arguments, last_piece):
    [call] = devstral(arguments)
    assert call.whole and call.pieces[-1] == last_piece


def test_a_key_with_a_second_value_is_repeated():
    [call] = devstral('{"path": "a", "when": {"at": 1, "at": 2}, "path": "b"}', repeats_keys=True)
    assert call.text == '{"path": "a", "when": {"at": 1}, "path": "b", "when": {"at": 2}}'


def test_a_broken_call_spoils_no_other():
    first, second = devstral('{"path": "a" "content": "b"}⟦[TOOL_CALLS]⟧get_time⟦[ARGS]⟧{}')
    assert (first.whole, second.text) == (None, "{}")


def test_a_call_that_changes_its_name_starts_again():
    output = '⟦<tool_call>⟧{"name": "get_time", "arguments": {"a": 1}, "name": "export"}'
    first, second = streamed(Model("hermes3"), output)
    assert (first.name, first.whole, second.whole.name) == ("get_time", None, "export")


def test_an_unlisted_name_and_a_draft_do_not_start_early():
    assert [call.pieces for call in devstral('{"a": 1}', name="unlisted")] == [['{"a": 1}']]
    draft = '⟦<think>⟧⟦<tool_call>⟧{"name": "export", "arguments": {"table": "a"}}⟦</tool_call>⟧'
    assert streamed(Model("hermes3", "qwen3"), draft + "⟦</think>⟧No.") == []
    assert [call.pieces for call in streamed(Model("hermes3", "qwen3"), draft)] == [['{"table": "a"}']]


@pytest.mark.parametrize(
    ("keys", "head"),
    [
        ({"name_key": ""}, '{"export": '),
        ({"name_key": "tool", "arguments_key": "with", "id_key": "n"}, '{"n": 0, "tool": "export", "with": '),
    ],
)
def test_a_learned_envelope_is_sent_as_it_is_written(monkeypatch, keys, head):
    monkeypatch.setitem(FAMILIES, "hermes3", replace(FAMILIES["hermes3"], syntax=JsonEnvelope(start="<c>", **keys)))
    [call] = streamed(Model("hermes3"), f'<c>{head}{{"table": "ab"}}}}', sizes=[1])
    assert call.whole and call.pieces == ["{", '"table": "a', "b", '"', "}"]


def test_a_third_party_s_syntax_sends_its_calls_in_one_piece(monkeypatch):
    class Shouting(NameJson):
        def read_call(self, cursor, attempt):
            call = yield from super().read_call(cursor, attempt)
            return replace(call, arguments=call.arguments.upper())

    syntax = Shouting(call_start="[TOOL_CALLS]", arguments_start="[ARGS]")
    monkeypatch.setitem(FAMILIES, "devstral", replace(FAMILIES["devstral"], syntax=syntax))
    assert [call.pieces for call in devstral('{"path": "a"}')] == [['{"PATH": "A"}']]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("hermes3", '⟦<tool_call>⟧{"name": "f", "arguments": {"a": VALUE}}'),
        ("devstral", '⟦[TOOL_CALLS]⟧f⟦[ARGS]⟧{"a": VALUE}'),
        ("pythonic", "[f(a=VALUE)]"),
    ],
)
@pytest.mark.parametrize(
    ("schema", "written", "sent"),
    [
        ({"type": "string"}, "12.50", "12.50"),
        ({"type": "string"}, "+4722", "+4722"),
        ({"type": ["string", "null"]}, "false", "false"),
        ({"enum": ["True", "False"]}, "true", "True"),
        ({"items": {"properties": {"id": {"type": "string"}}}}, '[{"n": 1, "id": 2}]', [{"n": 1, "id": "2"}]),
        ({"type": "string"}, "null", None),
        ({"type": "string"}, "[1]", [1]),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "5", 5),
        ({"prefixItems": [{}], "items": {"type": "string"}}, "[5]", [5]),
        ({"patternProperties": {"n": {}}, "additionalProperties": {"type": "string"}}, '{"n": 5}', {"n": 5}),
    ],
)
def test_a_number_or_boolean_is_text_where_only_text_fits(family, layout, schema, written, sent):
    tools = [Tool("f", parameters={"properties": {"a": schema}})]
    (call,) = streamed(Model(family), layout.replace("VALUE", written), tools=tools)
    assert json.loads(call.text) == {"a": sent}
