"""Each kind of slip in every syntax that can make it, where the labelled cases show it in one."""

import json

import pytest

from io_processing import Content, Reasoning, Tool, ToolCall
from io_processing.formats import FAMILIES
from tests.io_processing.output.replies import Model, Reply, spelled, write_calls

WEATHER, TIME = ("get_weather", {"city": "Oslo", "days": 2}), ("get_time", {})
ARGUMENTS = '{"city": "Oslo", "days": 2}'
ENVELOPE = f'{{"name": "get_weather", "arguments": {ARGUMENTS}}}'
TIME_ENVELOPE = '{"name": "get_time", "arguments": {}}'

FRAMES = {
    "hermes3": "⟦<tool_call>⟧\nBODY\n⟦</tool_call>⟧",
    "hermes": "<tool_call>BODY</tool_call>",
    "nemotron_nano_v2": "<TOOLCALL>BODY</TOOLCALL>",
    "mistral": "⟦[TOOL_CALLS]⟧BODY",
    "devstral": "⟦[TOOL_CALLS]⟧BODY",
    "llama3": "⟦<|python_tag|>⟧BODY",
    "granite": "⟦<|tool_call|>⟧BODY",
    "deepseek": "⟦<｜tool▁calls▁begin｜>⟧⟦<｜tool▁call▁begin｜>⟧BODY⟦<｜tool▁call▁end｜>⟧⟦<｜tool▁calls▁end｜>⟧",
    "qwen3coder": "⟦<tool_call>⟧\nBODY\n⟦</tool_call>⟧",
    "glm45": "⟦<tool_call>⟧BODY⟦</tool_call>⟧",
    "lfm2": "⟦<|tool_call_start|>⟧BODY⟦<|tool_call_end|>⟧",
    "gemma4": "⟦<|tool_call>⟧BODY⟦<tool_call|>⟧",
    "gptoss": " to=functions.get_weather⟦<|message|>⟧BODY⟦<|call|>⟧",
    "onyx": " to=get_weather⟦<|message|>⟧BODY⟦<|eom|>⟧",
}
BODIES = [
    ENVELOPE,
    f"[{ENVELOPE}]",
    f"```json\n{ENVELOPE}\n```",
    ENVELOPE.replace("arguments", "args"),
    f"get_weather{ARGUMENTS}",
    f"get_weather\n{ARGUMENTS}",
    f"get_weather{ENVELOPE}",
    "get_weather(city='Oslo', days=02)",
    "[get_weather(city='Oslo', days=2)]",
    'call:get_weather{city:"Oslo",days:2}',
    "<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>",
    f"<function=get_weather>{ARGUMENTS}</function>",
    '<function name="get_weather"><param name="city">Oslo</param><param name="days">2</param></function>',
    "get_weather\n<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key><arg_value>2</arg_value>",
]


def outcome(family, output, **options):
    reply = Model(family).reply(output, **options)
    return reply.values, reply.content


def is_content(family, output, **options):
    return outcome(family, output, **options) == ([], spelled(output))


class TestBackslashes:
    @pytest.mark.parametrize(
        ("family", "layout"),
        [
            ("hermes3", '⟦<tool_call>⟧{"name": "f", "arguments": {"a": "TEXT"}}'),
            ("devstral", '⟦[TOOL_CALLS]⟧f⟦[ARGS]⟧{"a": "TEXT"}'),
            ("pythonic", '[f(a="TEXT")]'),
            ("gemma4", '⟦<|tool_call>⟧call:f{a:"TEXT"}'),
        ],
    )
    @pytest.mark.parametrize(
        ("written", "sent"),
        [
            (r"C:\new\x64", None),
            (r"C:\apps\2024", None),
            (r"\\server\temp\data", None),
            (r"..\tests\data\n.txt", None),
            (r"C:\Program Files (x86)\new app\tools\run.exe", None),
            (r"copy C:\temp\new d:\data\tmp", None),
            (r"grep -E \bfoo\s+ src", None),
            (r"\"\d\"", r'"\d"'),
            (r"dir\nC:\temp\data\nThen stop.", "dir\nC:\\temp\\data\nThen stop."),
            (r"See C:\data for more.\nthanks", "See C:\\data for more.\nthanks"),
            (r"with p as f:\n\tfind('\d', '\\', '\u00e9')\n", "with p as f:\n\tfind('\\d', '\\', 'é')\n"),
            (r"C:\temp\new", "C:\temp\new"),
        ],
    )
    def test_a_string_with_an_invalid_escape_keeps_its_backslashes(self, family, layout, written, sent):
        assert outcome(family, layout.replace("TEXT", written)) == ([("f", {"a": sent or written})], "")


class TestPythonLiterals:
    @pytest.mark.parametrize(
        "layout",
        [
            "⟦<|tool_call_start|>⟧[create_event(KEY=VALUE)]",
            "⟦<|tool_call_start|>⟧[create_event(**{'KEY': VALUE})]",
            "⟦<|tool_call_start|>⟧{'name': 'create_event', 'arguments': {'KEY': VALUE}}",
        ],
    )
    @pytest.mark.parametrize(
        ("key", "written", "sent"),
        [
            ("guests", "{'a'}", ["a"]),
            ("guests", "{(1, 2), 3}", [[1, 2], "3"]),
            ("title", "f'{{a}}, b'", "{a}, b"),
            ("title", r"r'a\n, b'", r"a\n, b"),
            ("title", r"'x:\x1b[0m'", "x:\x1b[0m"),
            ("when", "{'hour': 09}", {"hour": 9}),
            ("reminders", "[{'minutes': -005}, {'minutes': 00}]", [{"minutes": -5}, {"minutes": 0}]),
            ("title", "007", None),
            ("when", "{'date': 0101}", None),
            ("undeclared", "07", None),
            ("title", "f'{{{a}}}'", None),
            ("guests", "{'a', 'b': 1}", None),
            ("when", "{**other}", None),
        ],
    )
    def test_a_literal_counts_if_it_has_one_reading(self, layout, key, written, sent):
        output = layout.replace("KEY", key).replace("VALUE", written)
        assert outcome("lfm2", output) == (([("create_event", {key: sent})], "") if sent else ([], spelled(output)))

    def test_raw_text_loses_its_zeros_only_as_a_number(self):
        output = "<function=get_weather><parameter=city>007</parameter><parameter=days>07</parameter></function>"
        assert outcome("qwen3coder", output) == ([("get_weather", {"city": "007", "days": 7})], "")

    def test_a_set_is_not_arguments(self):
        assert is_content("gemma4", '⟦<|tool_call>⟧call:get_weather{⟦<|"|>⟧Oslo⟦<|"|>⟧}⟦<tool_call|>⟧')


@pytest.mark.parametrize("family", FRAMES)
class TestOtherBodies:
    def test_any_known_body_is_read(self, family):
        outputs = [FRAMES[family].replace("BODY", body) for body in BODIES]
        if family == "glm45":  # Its own tags count only as tokens.
            outputs.pop()
        assert [output for output in outputs if outcome(family, output) != ([WEATHER], "")] == []

    @pytest.mark.parametrize(
        "body", ["[get_weather(city='Oslo', days=2), get_time()]", f"[{ENVELOPE}, {TIME_ENVELOPE}]"]
    )
    def test_several_calls_are_all_read(self, family, body):
        assert outcome(family, FRAMES[family].replace("BODY", body)) == ([WEATHER, TIME], "")

    @pytest.mark.parametrize(
        "body",
        [
            f"get_weather needs {ARGUMENTS}",
            "get_weather('Oslo')",
            "get_weather(city=",
            "<function=get_weather><parameter=city>Oslo",
        ],
    )
    def test_a_body_without_one_reading_is_content(self, family, body):
        calls, content = outcome(family, FRAMES[family].replace("BODY", body))
        assert not calls and body in content


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("hermes3", "⟦<tool_call>⟧print(end='')⟦</tool_call>⟧"),
        ("hermes3", "⟦<tool_call>⟧get_weather(city='Oslo'), days=2⟦</tool_call>⟧"),
        ("hermes3", '⟦<tool_call>⟧get_weather⟦</tool_call>⟧{"city": "Oslo"}'),
        ("hermes3", '⟦<tool_call>⟧{"name": "get_weather", "arguments": {"city": "Oslo"}, "days": 2}'),
        ("hermes3", '⟦<tool_call>⟧{"name": "get_weather", "arguments": {}, "args": {"city": "Oslo"}}'),
        ("hermes3", '⟦<tool_call>⟧{"name": "get_weather", "arguments": {"city": "Oslo"}, "arguments": {"days": 2}}'),
        ("devstral", '⟦[TOOL_CALLS]⟧unlisted{"city": "Oslo"}'),
        ("devstral", '⟦[TOOL_CALLS]⟧get_weather⟦[ARGS]⟧⟦[TOOL_CALLS]⟧{"town": "Oslo"}'),
        ("glm45", "⟦<tool_call>⟧get_weather⟦<tool_call>⟧town⟦</arg_key>⟧⟦<arg_value>⟧Oslo⟦</arg_value>⟧"),
        ("glm45", "⟦<tool_call>⟧get_weather⟦<tool_call>⟧⟦<arg_value>⟧Oslo⟦</arg_value>⟧⟦</tool_call>⟧"),
        ("glm45", "⟦<tool_call>⟧f⟦<arg_key>⟧a⟦</arg_key>⟧⟦<arg_key>⟧b⟦</arg_key>⟧⟦<arg_value>⟧1⟦</arg_value>⟧"),
        ("qwen3coder", "<function=get_weather><function=town>Oslo</parameter></function>"),
        ("qwen3coder", "<function=get_weather>\n<city>Oslo</city>\n<days>2</days>\n</function>"),
    ],
)
def test_a_call_that_would_lose_an_argument_or_need_a_guess_is_content(family, output):
    assert is_content(family, output)


@pytest.mark.parametrize(
    ("family", "body"),
    [
        ("qwen3coder", ENVELOPE),
        ("qwen3coder", f"<function=get_weather>{ARGUMENTS}</function>"),
        ("hermes3", ENVELOPE.replace("arguments", "args")),
        ("devstral", f"get_weather{ARGUMENTS}"),
        ("onyx", ARGUMENTS),
    ],
)
def test_under_a_grammar_only_the_own_form_is_a_call(family, body):
    output = FRAMES[family].replace("BODY", body)
    assert outcome(family, output) == ([WEATHER], "")
    assert not Model(family).reply(output, guided=True).calls


@pytest.mark.parametrize(("key", "envelope"), [("id", '"id": 5'), ("input", '"input": {"a": 1}')])
def test_a_parameter_is_not_taken_for_a_key_of_the_envelope(key, envelope):
    tools = [Tool("f", parameters={"properties": {key: {}}})]
    assert is_content("hermes3", f'⟦<tool_call>⟧{{"name": "f", {envelope}}}', tools=tools)


def test_a_name_that_splits_in_two_ways_is_not_split():
    tools = [Tool("get", parameters={"properties": {"id": {}}}), Tool("geti", parameters={"properties": {"d": {}}})]
    output = "⟦<tool_call>⟧getid⟦</arg_key>⟧⟦<arg_value>⟧1⟦</arg_value>⟧⟦</tool_call>⟧"
    assert is_content("glm45", output, tools=tools)
    assert outcome("glm45", output, tools=tools[:1]) == ([("get", {"id": 1})], "")


def with_each(written, tag, slip):
    """The text with one place of the tag changed at a time."""
    parts = written.split(tag)
    return [tag.join(parts[:place]) + slip + tag.join(parts[place:]) for place in range(1, len(parts))]


class TestTags:
    @pytest.mark.parametrize("family", FAMILIES)
    def test_a_doubled_token_is_one(self, family):
        model = Model(family)
        written = write_calls(model, [WEATHER, TIME])
        tags = [f"⟦{tag}⟧" for tag in model.control if tag != '<|"|>']
        outputs = [written, *(output for tag in tags for output in with_each(written, tag, tag * 2))]
        assert [output for output in outputs if outcome(family, output) != ([WEATHER, TIME], "")] == []

    @pytest.mark.parametrize(
        ("family", "tag", "slip"),
        [
            *(("glm45", f"⟦{tag}⟧", "") for tag in ("<arg_key>", "</arg_key>", "<arg_value>")),
            ("glm45", "⟦<arg_key>⟧", "⟦<tool_call>⟧"),
            ("glm45", "⟦<arg_value>⟧", "⟦<arg_key>⟧"),
            *(("qwen3coder", "<parameter=", slip) for slip in ("", "<", "parameter=", "<paramter=", "<function=")),
            *(("qwen3coder", tag, tag * 2) for tag in ("<function=", "<parameter", "</parameter>\n", "</function>")),
            ("minicpm5", "⟦<param⟧", "⟦<function⟧"),
            ("minicpm5", "⟦<param⟧", ""),
            ("onyx", "<atem:parameter", "<parameter"),
            ("devstral", "⟦[ARGS]⟧", "⟦[CALL_ID]⟧a1b2c3d4e"),
            ("devstral", "⟦[ARGS]⟧", "⟦[ARGS]⟧⟦[TOOL_CALLS]⟧"),
            ("deepseek", "⟦<｜tool▁sep｜>⟧", "\n"),
            ("gemma4", "call:", "call:call:"),
            ("gptoss", " ⟦<|constrain|>⟧json", "commentary"),
        ],
    )
    def test_an_inner_tag_may_be_missing_doubled_or_the_wrong_one(self, family, tag, slip):
        outputs = with_each(write_calls(Model(family), [WEATHER]), tag, slip)
        assert outputs and [output for output in outputs if outcome(family, output) != ([WEATHER], "")] == []

    @pytest.mark.parametrize(
        ("family", "value"),
        [("qwen3coder", "<parameter>\n1\n</parameter>"), ("glm45", "⟦<arg_value>⟧1⟦</arg_value>⟧")],
    )
    def test_a_pair_of_tags_in_a_value_is_not_doubled(self, family, value):
        output = write_calls(Model(family), [("get_weather", {"city": value})])
        assert outcome(family, output) == ([("get_weather", {"city": spelled(value)})], "")

    @pytest.mark.parametrize(
        "layout",
        ["END CALL", "CALL END END", "CALL START", "⟦<think>⟧⟦</think>⟧END CALL", "END⟦<think>⟧⟦</think>⟧CALL"],
    )
    @pytest.mark.parametrize("family", ["hermes3", "qwen3coder", "lfm2", "deepseek", "gemma4"])
    def test_a_surplus_token_is_dropped_and_is_no_broken_call(self, family, layout):
        model = Model(family, "qwen3")
        syntax, parser = model.format.family.syntax, model.parser()
        output = layout.replace("END", f"⟦{syntax.end}⟧").replace("START", f"⟦{syntax.start}⟧")
        events = parser.feed(model.encode(output.replace("CALL", write_calls(model, [TIME]))))
        assert Reply.of(events + parser.finish(cut=False)) == Reply(calls=[("get_time", "{}")])
        assert parser.counts.broken == 0

    def test_a_broken_call_keeps_its_end_tag_before_a_sound_one(self):
        broken = "⟦<tool_call>⟧the weather⟦</tool_call>⟧"
        assert outcome("hermes3", f"{broken}⟦<tool_call>⟧{TIME_ENVELOPE}") == ([TIME], spelled(broken))

    def test_a_token_is_not_surplus_in_prose_or_at_a_cut(self):
        assert is_content("hermes3", "It ends with ⟦</tool_call>⟧ ⟦</tool_call>⟧.")
        assert outcome("hermes3", f"⟦<tool_call>⟧{TIME_ENVELOPE}⟦<tool_call>⟧", cut=True) == ([TIME], "<tool_call>")


class TestHeaders:
    @pytest.mark.parametrize("rest", ["⟦<|channel|>⟧commentary⟦<|message|>⟧", " json⟦<|message|>⟧"])
    def test_a_recipient_begins_a_message(self, rest):
        output = f"⟦<|channel|>⟧analysis⟦<|message|>⟧Ask. to=functions.get_time{rest}{{}}"
        assert Model("gptoss", "gptoss").reply(output) == Reply("Ask.", calls=[("get_time", "{}")])
        assert not Model("gptoss", "gptoss").reply(output, guided=True).calls

    def test_a_recipient_in_prose_is_held_only_to_its_end(self):
        model = Model("onyx", "onyx")
        assert model.parser().feed(model.encode(" to=self⟦<|message|>⟧Set to=me or it")) == [
            Reasoning("Set to=me or it")
        ]

    def test_a_channel_as_recipient_routes_the_message(self):
        block = write_calls(Model("onyx"), [TIME]).replace("to=get_time", "to=commentary")
        reply = Model("onyx", "onyx").reply(f" to=analysis⟦<|message|>⟧Hm.⟦<|eom|>⟧⟦<|start|>⟧assistant{block}")
        assert reply == Reply("Hm.", calls=[("get_time", "{}")])


class TestUntagged:
    @pytest.mark.parametrize("family", FAMILIES)
    def test_an_answer_that_is_wholly_envelopes_is_calls(self, family):
        nested = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
        answers = {
            f"\n{ENVELOPE}\n": [WEATHER],
            f"```\n[{ENVELOPE}, {TIME_ENVELOPE}]\n```": [WEATHER, TIME],
            f"```json\n{ENVELOPE}\n{TIME_ENVELOPE}": [WEATHER, TIME],
            "{'args': {}, 'name': 'get_time',}": [TIME],
            json.dumps({"tool_calls": [nested]}): [WEATHER],
        }
        assert {answer: outcome(family, answer) for answer in answers} == {
            answer: (calls, "") for answer, calls in answers.items()
        }

    def test_it_may_follow_reasoning(self):
        assert Model("hermes3", "qwen3").reply(f"⟦<think>⟧Hm.⟦</think>⟧\n{ENVELOPE}").values == [WEATHER]

    def test_an_end_tag_shows_that_only_the_start_tag_is_missing(self):
        assert outcome("hermes3", f"{ENVELOPE}\n⟦</tool_call>⟧Wait.") == ([WEATHER], "Wait.")

    @pytest.mark.parametrize("option", ["guided", "prefill", "cut"])
    def test_it_is_content_under_a_grammar_after_a_prefill_and_at_a_cut(self, option):
        assert is_content("hermes3", ENVELOPE, **{option: True})

    def test_one_unlisted_name_makes_it_all_content(self):
        assert is_content("hermes3", f"[{ENVELOPE}, {TIME_ENVELOPE.replace('time', 'date')}]")

    def test_a_later_message_is_not_the_whole_answer(self):
        final = "⟦<|start|>⟧assistant⟦<|channel|>⟧final⟦<|message|>⟧"
        assert outcome("gptoss", f"{final}Like so: {final}{ENVELOPE}") == ([], f"Like so: {ENVELOPE}")

    @pytest.mark.parametrize(
        "start",
        [
            *("`x", "```p", "```json\n[1", "```\nl", "{}", "[[", '{"c', '{"name": "get_d', '{"name": 1', '{"id": ['),
            *('{"type": "o', '{"name": "get_time"}', '{"name": "get_time", "d', f"{ENVELOPE} S"),
        ],
    )
    def test_an_answer_is_held_until_the_first_character_that_rules_a_call_out(self, start):
        model = Model("hermes3")
        parser = model.parser()
        assert parser.feed(model.encode(start[:-1])) == []
        assert parser.feed(model.encode(start[-1])) == [Content(start)]


def test_a_mended_call_is_counted_as_repaired():
    model = Model("glm45")
    parser, written = model.parser(), write_calls(model, [WEATHER])
    slipped = written.replace("⟦<arg_key>⟧", "") + FRAMES["glm45"].replace("BODY", ENVELOPE)
    events = parser.feed(model.encode(written + slipped)) + parser.finish(cut=False)
    assert all(isinstance(event, ToolCall) for event in events)
    assert (parser.counts.parsed, parser.counts.repaired, parser.counts.broken) == (3, 2, 0)
