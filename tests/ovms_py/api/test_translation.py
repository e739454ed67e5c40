"""What the protocols must agree on, from a body to a Request."""

import pytest

from io_processing.conversation import Message
from ovms_py.api.anthropic.messages import MessagesRequest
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
