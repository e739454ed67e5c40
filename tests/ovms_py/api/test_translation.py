"""What the protocols must agree on, from a body to a Request."""

import pytest

from io_processing.conversation import Message
from ovms_py.api.anthropic.messages import MessagesRequest
from ovms_py.api.ollama.chat import OllamaChat
from ovms_py.api.openai.chat import ChatRequest
from ovms_py.api.openai.responses.request import ResponsesRequest
from ovms_py.api.openai.responses.tools import FunctionTool, Toolbox
from ovms_py.errors import InvalidRequest

HELLO = {"role": "user", "content": "Hello"}


def chat_allowing(*names):
    tools, allowed = ([{"function": {"name": name}} for name in each] for each in ("ab", names))
    choice = {"type": "allowed_tools", "allowed_tools": {"tools": allowed}}
    return ChatRequest(model="m", messages=[HELLO], tools=tools, tool_choice=choice).translate()


def responses_allowing(*names):
    allowed = [{"type": "web_search"}, *({"type": "function", "name": name} for name in names)]
    body = ResponsesRequest(model="m", tool_choice={"type": "allowed_tools", "tools": allowed})
    return body.translate([Message("user", "Hello")], Toolbox([FunctionTool(name="a"), FunctionTool(name="b")]))


@pytest.mark.parametrize("allowing", [chat_allowing, responses_allowing])
def test_allowed_tools_must_be_among_the_listed_ones(allowing):
    assert [tool.name for tool in allowing("b").prompt.tools] == ["b"]
    with pytest.raises(InvalidRequest, match="'c' is not among") as raised:
        allowing("b", "c")
    assert raised.value.param == "tool_choice"


def in_every_protocol(**fields):
    bodies = (kind(model="m", messages=[HELLO], **fields) for kind in (ChatRequest, MessagesRequest, OllamaChat))
    responses = ResponsesRequest(model="m", **fields).translate([Message("user", "Hello")], Toolbox([]))
    return [responses, *(body.translate() for body in bodies)]


ON = {"enable_thinking": True, "thinking": True}
OFF = {"enable_thinking": False, "thinking": False, "reasoning_effort": "none"}


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({}, {}),
        *[({name: False}, OFF) for name in ("enable_thinking", "thinking", "think")],
        *[({name: True}, ON) for name in ("enable_thinking", "thinking", "think")],
        ({"thinking": {"type": "disabled"}}, OFF),
        ({"reasoning": {"effort": "none"}}, OFF),
        ({"reasoning": {"enabled": False}}, OFF),
        ({"reasoning_effort": "none"}, OFF),
        ({"think": "low"}, ON | {"reasoning_effort": "low"}),
        ({"reasoning": {"max_tokens": 9}}, {}),
        ({"enable_thinking": False, "reasoning_effort": "high"}, OFF),
        ({"enable_thinking": True, "reasoning_effort": "none"}, ON),
        ({"thinking": {"type": "enabled"}, "think": False}, ON),
        ({"think": True, "chat_template_kwargs": {"enable_thinking": False}}, ON | {"enable_thinking": False}),
    ],
)
def test_every_protocol_takes_every_switch_for_thinking(fields, variables):
    assert [request.prompt.template_variables for request in in_every_protocol(**fields)] == [variables] * 4


@pytest.mark.parametrize(
    ("given", "variables"),
    [
        *[(off, OFF) for off in ("false", "off", "disabled", "none", 0, {"enabled": "no", "budget_tokens": "all"})],
        *[(unclear, {}) for unclear in ("Let me see.", 7, [False], {}, {"type": "deep"}, {"effort": 3})],
    ],
)
@pytest.mark.parametrize("field", ["thinking", "think", "reasoning"])
def test_a_foreign_switch_counts_if_its_meaning_is_clear_and_is_never_refused(field, given, variables):
    assert ChatRequest(model="m", messages=[HELLO], **{field: given}).translate().prompt.template_variables == variables


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (None, None, None)),
        ({"tool_call_retries": 0, "min_tool_call_probability": 0.9, "thinking_budget_tokens": 0}, (0, 0.9, 0)),
        ({"thinking_token_budget": -1, "reasoning": {"max_tokens": 9}}, (None, None, -1)),
        ({"thinking": {"type": "enabled", "budget_tokens": 8}}, (None, None, 8)),
        ({"reasoning": {"max_tokens": 9}}, (None, None, 9)),
    ],
)
def test_every_protocol_takes_retries_confidence_and_budgets(fields, expected):
    for request in in_every_protocol(**fields):
        assert (request.tool_call_retries, request.min_tool_call_probability, request.thinking_budget) == expected


def test_the_traces_of_hosted_tools_are_left_out_of_messages():
    blocks = [
        {"type": "text", "text": "Searching."},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": "Sunny.", "citations": []},
    ]
    request = MessagesRequest(model="m", messages=[HELLO, {"role": "assistant", "content": blocks}, HELLO]).translate()
    answer = request.prompt.messages[1]
    assert (answer.content, list(answer.tool_calls)) == ("Searching.\nSunny.", [])
