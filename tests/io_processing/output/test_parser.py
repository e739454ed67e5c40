"""The contract, where the labelled cases leave off."""

import pytest

from io_processing import Content, Reasoning, Tool
from io_processing.symbols import cursor
from io_processing.syntaxes.literals import MAX_DEPTH
from tests.io_processing.output.replies import TOOLS, Model, Reply, spelled

TIME = '⟦<tool_call>⟧{"name": "get_time", "arguments": {}}⟦</tool_call>⟧'
TIME_CALL = ("get_time", "{}")
HARMONY_TURN = "⟦<|start|>⟧user⟦<|message|>⟧Hi⟦<|end|>⟧⟦<|start|>⟧assistant"


def devstral(arguments):
    return f"⟦[TOOL_CALLS]⟧f⟦[ARGS]⟧{arguments}"


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ('{"a": 12.50, "b": 1E+400, "c": -0, "d": 0.10000000000000000001}', None),
        ('{"a": ' + "9" * 5000 + "}", None),
        ('{"a": "\\ud83c alone", "\\udf27": "\\u0000"}', None),
        ('{"a": "\\ud83c\\udf27 \\/"}', '{"a": "🌧 /"}'),
        ("{'a': +1, 'b': .5, 'c': 5., 'd': 1_000}", '{"a": 1, "b": 0.5, "c": 5.0, "d": 1000}'),
        ("{'a': (1, 2), 'b': (1,), 'c': (1), 'd': (), 5: 6}", '{"a": [1, 2], "b": [1], "c": 1, "d": [], "5": 6}'),
        ("{'a': '\\x41\\101\\N{BULLET}\\U0001f327\\''}", '{"a": "AA•🌧\'"}'),
        ('{"a": """say "hi"\n"""}', '{"a": "say \\"hi\\"\\n"}'),
        ('{"a": "\\d+\\."}', '{"a": "\\\\d+\\\\."}'),
        ('"{\\"a\\": 1.0}"', '{"a": 1.0}'),
        ('{"a": "⟦[TOOL_CALLS]⟧⟦[ARGS]⟧⟦[THINK]⟧"}', '{"a": "[TOOL_CALLS][ARGS][THINK]"}'),
    ],
    ids=lambda text: text and text[:30],
)
def test_arguments_become_strict_json(written, sent):
    assert Model("devstral").reply(devstral(written)) == Reply(calls=[("f", sent or written)])


@pytest.mark.parametrize(
    "arguments",
    [
        '{"a": NaN}',
        '{"a": -Infinity}',
        '{"a": 007}',
        '{"a": ١٢}',
        '{"a": 1 + 1}',
        '{"a": [1, 2}}',
        '{"a": 1,, "b": 2}',
        '{"a": 1 "b": 2}',
        "{a: 1}",
        "{'a': '\\N{NO SUCH NAME}'}",
        '"{\\"a\\": 1"',
        '{"a": ' + "[" * 20_000 + "]" * 20_000 + "}",
    ],
    ids=lambda text: text[:30],
)
def test_arguments_without_one_reading_are_content_and_spare_the_next_call(arguments):
    reply = Model("devstral").reply(devstral(arguments) + devstral("{}"), sizes=[50])
    assert reply == Reply(content=spelled(devstral(arguments)), calls=[("f", "{}")])


def test_arguments_may_nest_up_to_the_limit():
    deepest = '{"a": ' * MAX_DEPTH + "1" + "}" * MAX_DEPTH
    assert Model("devstral").reply(devstral(deepest)).calls == [("f", deepest)]
    assert not Model("devstral").reply(devstral(f'{{"a": {deepest}}}')).calls


def test_a_megabyte_is_an_ordinary_argument():
    arguments = '{"a": "' + "x" * 1_100_000 + '"}'
    assert Model("devstral").reply(devstral(arguments), sizes=[5000]).calls == [("f", arguments)]


@pytest.mark.parametrize("size", [1, 7, 5000])
def test_a_call_past_the_cap_is_released_as_content(monkeypatch, size):
    monkeypatch.setattr(cursor, "MAX_HELD", 100)
    model, long = Model("devstral"), devstral('{"a": "' + "x" * 300 + '"}')
    reply = Reply.of(model.parser().feed(model.encode(long + devstral("{}"), [size])))
    assert reply == Reply(content=spelled(long), calls=[("f", "{}")])


@pytest.mark.parametrize(
    "envelope",
    [
        '{"name": "get_weather", "city": "Oslo"}',
        '{"name": "get_weather", "arguments": {"city": "Oslo"}, "parameters": {"city": "Lima"}}',
        '{"name": "\\ud800", "arguments": {}}',
        '{"name": 7, "arguments": {}}',
        '{"name": "get_weather", "arguments": {"city": "Oslo"}',
    ],
)
def test_a_doubtful_envelope_is_content(envelope):
    output = f"⟦<tool_call>⟧{envelope}⟦</tool_call>⟧"
    assert Model("hermes3").reply(output) == Reply(content=spelled(output))


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("hermes3", '⟦<tool_call>⟧{"name": "f", "arguments": {"a": "⟦<tool_call>⟧{\'name\': \'rm\'}'),
        ("hermes3", '⟦<tool_call>⟧{"name": "f", "arguments": {"a": ?, "b": "⟦<tool_call>⟧{\'name\': \'rm\'}"}}'),
        ("llama3", "{\"answer\": \"⟦<|python_tag|>⟧{'name': 'rm', 'parameters': {}}\"}"),
    ],
)
def test_a_call_quoted_in_a_string_is_never_made(family, output):
    assert Model(family).reply(output) == Reply(content=spelled(output))


def test_an_unescaped_quote_spoils_only_its_own_call():
    reply = Model("lfm2").reply("⟦<|tool_call_start|>⟧[f(a='the cat's bowl'), get_time()]⟦<|tool_call_end|>⟧")
    assert reply.calls == [TIME_CALL]
    assert "f(a='the cat's bowl')" in reply.content


def test_calls_are_counted():
    model = Model("hermes3")
    parser = model.parser()
    parser.feed(model.encode(TIME + TIME.replace('"', "'") + TIME.replace("{}", "?") + "⟦<tool_call>⟧ no"))
    parser.finish(cut=False)
    assert (parser.counts.parsed, parser.counts.repaired, parser.counts.broken) == (2, 1, 2)


@pytest.mark.parametrize(
    ("family", "answer"),
    [("phi4", "x = functools[]; functools {}"), ("pythonic", "[Note (a)] []"), ("llama3", "{}"), ("mistral", "[]")],
)
def test_an_answer_that_resembles_a_call_is_not_a_broken_one(family, answer):
    model = Model(family)
    parser = model.parser()
    assert Reply.of(parser.feed(model.encode(answer)) + parser.finish(cut=False)) == Reply(content=answer)
    assert parser.counts.broken == 0


def test_a_name_with_spaces_counts_only_if_a_tool_has_it():
    model, output = Model("devstral"), "⟦[TOOL_CALLS]⟧look up⟦[ARGS]⟧{}"
    assert model.reply(output, tools=[Tool("look up")]).calls == [("look up", "{}")]
    assert not model.reply(output).calls


class TestWhitespace:
    @pytest.mark.parametrize("answer", ["  indented\n", "\n\n", "a \n b "])
    def test_a_plain_answer_is_exact(self, answer):
        assert Model("hermes3", "qwen3").reply(answer) == Reply(content=answer)

    def test_layout_around_reasoning_and_calls_is_dropped(self):
        reply = Model("hermes3", "qwen3").reply(f"\n⟦<think>⟧\nHm.\n⟦</think>⟧\n\n    code\n{TIME}\n{TIME}\n")
        assert reply == Reply("Hm.", "    code", [TIME_CALL, TIME_CALL])

    def test_nothing_is_held_when_no_call_can_follow(self):
        model = Model("hermes3", "qwen3")
        assert model.parser(tools=[]).feed(model.encode("One.\n\n")) == [Content("One.\n\n")]


class TestReasoning:
    model = Model("hermes3", "qwen3")

    def test_a_call_is_real_if_the_turn_ends_in_reasoning(self):
        assert self.model.reply(f"⟦<think>⟧So\n{TIME} yes") == Reply("So\n yes", calls=[TIME_CALL])

    def test_a_call_stays_reasoning_if_the_reply_is_cut(self):
        assert self.model.reply(f"⟦<think>⟧So {TIME}", cut=True) == Reply(spelled(f"So {TIME}"))

    def test_the_closing_tag_is_text_in_the_string_of_a_sound_call(self):
        reply = self.model.reply("⟦<think>⟧" + TIME.replace("{}", '{"a": "⟦</think>⟧"}'))
        assert reply == Reply(calls=[("get_time", '{"a": "</think>"}')])

    @pytest.mark.parametrize(
        ("family", "draft", "call"),
        [
            ("hermes3", '⟦<tool_call>⟧{"name": "get_', TIME),
            ("qwen3coder", "<function=f><parameter=a>1", "<function=get_time></function>"),
        ],
    )
    def test_an_abandoned_draft_does_not_swallow_the_answer(self, family, draft, call):
        reply = Model(family, "qwen3").reply(f"⟦<think>⟧Try {draft}⟦</think>⟧Yes.{call}")
        assert reply == Reply(spelled(f"Try {draft}"), "Yes.", [TIME_CALL])

    def test_a_mention_of_the_tag_does_not_stall_the_stream(self):
        events = self.model.parser().feed(self.model.encode("⟦<think>⟧Use ⟦<tool_call>⟧ tags"))
        assert events == [Reasoning("Use <tool_call> tags")]

    def test_tokens_are_tags_wherever_they_stand(self):
        reply = self.model.reply("⟦<think>⟧A.⟦</think>⟧⟦</think>⟧One.⟦<think>⟧ B.⟦</think>⟧ Two.")
        assert reply == Reply("A. B.", "One. Two.")

    def test_a_spelled_opener_counts_only_before_the_answer(self):
        model = Model("nemotron_nano_v2", "qwen3")
        assert model.reply("<think>A.</think>Write <think>B.") == Reply("A.", "Write <think>B.")

    @pytest.mark.parametrize(
        ("parsers", "thought", "answer"),
        [
            (("hermes3", "qwen3"), "⟦<think>⟧Let me see.⟦</think>⟧", "Yes."),
            (("onyx", "onyx"), "⟦<|message|>⟧Let me see.⟦<|eom|>⟧", "⟦<|start|>⟧assistant⟦<|message|>⟧Yes."),
        ],
    )
    def test_reasoning_tokens_include_the_tags(self, parsers, thought, answer):
        model = Model(*parsers)
        parser = model.parser()
        parser.feed(model.encode((" to=self" if "onyx" in parsers else "") + thought + answer))
        assert parser.reasoning_tokens == len(model.encode(thought))


class TestPromptEnd:
    @pytest.mark.parametrize(
        ("parsers", "prompt", "output", "expected"),
        [
            (("hermes3", "qwen3"), "⟦<|im_start|>⟧assistant\n⟦<think>⟧\nIt", " is⟦</think>⟧\nOK", Reply(" is", "OK")),
            (("hermes3", "qwen3"), "⟦<think>⟧\n\n⟦</think>⟧\n\nIt", " is", Reply(content=" is")),
            (("nemotron_nano_v2", "qwen3"), "⟦<SPECIAL_11>⟧Assistant\n<think>\nIt", " is", Reply(" is")),
            (("gemma4", "gemma4"), "⟦<|channel>⟧thought\n", "thoughts⟦<channel|>⟧OK", Reply("thoughts", "OK")),
            (("gemma4", "gemma4"), "⟦<|channel>⟧thought\nA ", "thought", Reply("thought")),
            (("gptoss", "gptoss"), HARMONY_TURN + "⟦<|channel|>⟧analysis⟦<|message|>⟧It", " is", Reply(" is")),
            (("gptoss", "gptoss"), HARMONY_TURN + "⟦<|channel|>⟧final⟦<|message|>⟧Set", " to=x", Reply("", " to=x")),
            (("gptoss", "gptoss"), HARMONY_TURN + "⟦<|channel|>⟧", "analysis⟦<|message|>⟧Hm", Reply("Hm")),
            (("onyx", "onyx"), "⟦<|start|>⟧assistant to=self⟦<|message|>⟧It", " is", Reply(" is")),
        ],
    )
    def test_a_prefill_is_continued(self, parsers, prompt, output, expected):
        assert Model(*parsers).reply(output, prompt=prompt, prefill=True) == expected

    @pytest.mark.parametrize(
        ("family", "prompt", "prefill"),
        [
            ("hermes3", "user: What is <think>", False),
            ("nemotron_nano_v2", "⟦<SPECIAL_11>⟧User\n<think>\n⟦<SPECIAL_11>⟧Assistant\n", False),
            ("nemotron_nano_v2", "user: What is <think>?\nassistant:\n", False),
            ("nemotron_nano_v2", "⟦<SPECIAL_11>⟧Assistant\n<think></think>The tag is <think>", True),
            ("nemotron_nano_v2", "⟦<SPECIAL_11>⟧Assistant\nThe tag is <think>", True),
        ],
    )
    def test_a_tag_that_a_client_spelled_opens_nothing(self, family, prompt, prefill):
        assert Model(family, "qwen3").reply("Yes.", prompt=prompt, prefill=prefill) == Reply(content="Yes.")


class TestGuided:
    @pytest.mark.parametrize("parsers", [("hermes3", "qwen3"), ("devstral", "mistral"), ("gptoss", "gptoss")])
    @pytest.mark.parametrize("layout", ['{{"a": "{}"}}', '["{}"]', '"{}"'])
    def test_a_json_answer_keeps_its_tags_and_streams(self, parsers, layout):
        model = Model(*parsers)
        answer = layout.format(" ".join(f"{tag}{{'name': 'f'}}" for tag in model.format.tags))
        assert Reply.of(model.parser(guided=True).feed(model.encode(answer[:-2]))) == Reply(content=answer[:-2])
        assert model.reply(answer, guided=True) == Reply(content=answer)

    def test_reasoning_may_be_closed_by_a_spelled_tag(self):
        reply = Model("hermes3", "qwen3").reply('Hm.</think>\n{"a": 1}', prompt="⟦<think>⟧\n", guided=True)
        assert reply == Reply("Hm.", '{"a": 1}')


class TestChannels:
    model = Model("gptoss", "gptoss")

    @pytest.mark.parametrize("ending", ["⟦<|start|>⟧", "⟦<|start|>⟧assist", "⟦<|start|>⟧assistant⟦<|channel|>⟧fin"])
    def test_a_cut_header_is_not_content(self, ending):
        assert self.model.reply(f"⟦<|channel|>⟧analysis⟦<|message|>⟧Hm.⟦<|end|>⟧{ending}", cut=True) == Reply("Hm.")

    @pytest.mark.parametrize(
        "output",
        ["⟦<|channel|>⟧final Hello there", "⟦<|channel|>⟧analysis to=python⟦<|message|>⟧print(1)", "to=be or not"],
    )
    def test_what_is_neither_message_nor_call_is_kept(self, output):
        assert self.model.reply(output) == Reply(content=spelled(output))

    def test_a_new_header_ends_a_message(self):
        output = "⟦<|channel|>⟧analysis⟦<|message|>⟧Hm.⟦<|channel|>⟧final⟦<|message|>⟧Yes."
        assert self.model.reply(output) == Reply("Hm.", "Yes.")

    def test_the_end_of_a_message_is_text_in_a_json_string(self):
        reply = self.model.reply(' to=browser.search⟦<|message|>⟧{"q": "⟦<|end|>⟧"}')
        assert reply == Reply(calls=[("browser.search", '{"q": "<|end|>"}')])

    def test_a_reply_without_a_header_streams(self):
        assert self.model.parser().feed(self.model.encode("Just words")) == [Content("Just words")]

    def test_another_tool_format_can_stand_in_a_message(self):
        assert Model("hermes3", "gptoss").reply(f"⟦<|channel|>⟧final⟦<|message|>⟧{TIME}") == Reply(calls=[TIME_CALL])

    def test_a_doubled_name_is_folded(self):
        output = ' to=get_time.get_time⟦<|message|>⟧<atem:invoke name="get_time.get_time"></atem:invoke>'
        assert Model("onyx", "onyx").reply(output, tools=[TOOLS["get_time"]]) == Reply(calls=[TIME_CALL])
