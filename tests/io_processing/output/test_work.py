"""Work grows linearly, also on replies that never close what they open. It is counted in calls, not in time."""

import sys

import pytest

from io_processing import PiecewiseParser
from tests.io_processing.output.replies import Model


def steps(model, output, **options):
    parser, ids, count = model.parser(**options), model.encode(output), 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        parser.feed(ids)
        parser.finish(cut=False)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("parsers", "start", "repeated"),
    [
        (("hermes",), "", "<tool_call>"),
        (("hermes",), "", '<tool_call>{"a": "'),
        (("hermes",), "<tool_call>", "[{"),
        (("hermes",), '<tool_call>{"name": "f"}', " "),
        (("hermes3", "qwen3"), "", '⟦<think>⟧⟦<tool_call>⟧{"a": "⟦</think>⟧'),
        (("hermes3", "qwen3"), "⟦<think>⟧", '⟦<tool_call>⟧{"name": "f"} '),
        (("devstral",), "", "⟦[TOOL_CALLS]⟧f⟦[ARGS]⟧{"),
        (("qwen3coder",), "", "<function=f><parameter=a>"),
        (("qwen3coder",), "<function=f><parameter=a>", "</parameter> x\n</function> "),
        (("minicpm5",), "", '⟦<function⟧ name="f">⟦<param⟧ name="a"><![CDATA[]]> '),
        (("pythonic",), "[", "f(a=["),
        (("gemma4",), "", '⟦<|tool_call>⟧call:f{a:⟦<|"|>⟧'),
        (("gptoss", "gptoss"), "", '⟦<|start|>⟧ to=f⟦<|message|>⟧{"a": "⟦<|end|>⟧'),
        (("hermes3",), "", "⟦<tool_call>⟧get_weather(city='"),
        (("hermes3",), "", "⟦<tool_call>⟧<function=f><parameter=a>"),
        (("hermes3",), "⟦<tool_call>⟧", "get_time() "),
        (("hermes3",), "⟦<tool_call>⟧[", "get_time(), "),
        (("hermes3",), "", "⟦</tool_call>⟧ ⟦<tool_call>⟧"),
        (("hermes3",), "```json\n[", '{"name": "get_time", "args": {}}, '),
        (("hermes3",), "", '{"function": '),
        (("hermes3", "qwen3"), "", "⟦<think>⟧"),
        (("devstral",), "", "⟦[TOOL_CALLS]⟧get_weather⟦[ARGS]⟧"),
        (("qwen3coder",), "", '⟦<tool_call>⟧{"a": "'),
        (("qwen3coder",), "<function=get_weather><parameter=city>", "</parameter>"),
        (("glm45",), "⟦<tool_call>⟧get_weather⟦<arg_key>⟧a⟦</arg_key>⟧⟦<arg_value>⟧", "⟦</arg_value>⟧⟦</arg_key>⟧ x"),
        (("glm45",), "", "⟦<tool_call>⟧get_weather"),
        (("onyx", "onyx"), " to=self⟦<|message|>⟧", ".to="),
        (("onyx", "onyx"), "", ' to=user⟦<|message|>⟧{"args": "'),
    ],
)
def test_ten_times_the_reply_is_ten_times_the_work(parsers, start, repeated):
    model = Model(*parsers)
    assert steps(model, start + repeated * 400) < 11 * steps(model, start + repeated * 40)


@pytest.mark.parametrize(
    ("family", "start", "repeated"),
    [
        ("hermes3", '⟦<tool_call>⟧{"name": "export", "arguments": {"table": "', r"a b\n"),
        ("hermes3", '⟦<tool_call>⟧{"name": "export", "arguments": {"table": "', r"\bC:\n"),
        ("hermes3", "", '⟦<tool_call>⟧{"name": "export", "arguments": {"a": 1 '),
        ("lfm2", "⟦<|tool_call_start|>⟧[export(table=[", "{'a': [1]}, "),
        ("qwen3coder", "<function=export><parameter=table>", "</parameter> x\n"),
        ("qwen3coder", "<function=export><parameter=table></a>", "    "),
    ],
)
def test_and_so_it_is_with_arguments_in_pieces(family, start, repeated):
    short, long = (steps(Model(family), start + repeated * times, kind=PiecewiseParser) for times in (40, 400))
    assert long < 11 * short
