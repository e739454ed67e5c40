"""A withheld tool is never called, in any family's form and after any repair."""

import pytest

from io_processing import CallStart, OutputParser, PiecewiseParser, Tool, ToolCall
from tests.io_processing.output.replies import CASES, TOOLS, Model, Reply

CALLING = [case for case in CASES if case["expect"]["tool_calls"]]


@pytest.mark.parametrize("kind", [OutputParser, PiecewiseParser])
@pytest.mark.parametrize("case", CALLING, ids=lambda case: case["id"])
def test_no_reply_calls_it_or_begins_to_and_its_text_is_kept(case, kind):
    name = case["expect"]["tool_calls"][0]["name"]
    model = Model(case["tool_parser"], case["reasoning_parser"])
    tools = [Tool("other"), *(TOOLS[each] for each in case["tools"] if each != name)]
    parser = model.parser(case["prompt_tail"], tools, kind, withheld=[name])
    events = parser.feed(model.encode(case["output"]) + ([model.eos] if case["end"] == "stop" else []))
    events += parser.finish(cut=case["end"] != "stop")
    assert name not in {event.name for event in events if isinstance(event, ToolCall | CallStart)}
    reply = Reply.of(events)
    assert {called for called, _ in reply.calls} <= {call["name"] for call in case["expect"]["tool_calls"]}
    assert name in reply.reasoning + reply.content


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("exportjson", "{}"), ("erase", '{"name": "export", "arguments": {}}'), ("erasejson", "{}")],
)
def test_nor_is_its_call_mended_into_another(name, arguments):
    output = f"⟦<|channel|>⟧commentary to=functions.{name}⟦<|message|>⟧{arguments}"
    reply = Model("gptoss", "gptoss").reply(output, tools=[Tool("export")], withheld=["exportjson", "erase"])
    assert reply.calls == [] and arguments in reply.content
