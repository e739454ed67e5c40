"""A call's arguments in pieces, as the SDKs' own accumulators see them."""

import json

import anthropic
import pytest
from langchain_openai import ChatOpenAI

from scripts.support import playback
from scripts.support.launcher import MODEL, serve_model
from tests.end_to_end.api import protocols
from tests.end_to_end.api.script import OSLO, PARSERS, SCHEMA, TEMPLATE, call

FILE = {"path": "a.py", "content": 'def greet():\n    print("héllo \\\\ 🌦")\n'}
WRITING = call("write", json.dumps(FILE, ensure_ascii=False))
REPLIES = {
    "file": f"Writing.\n{WRITING}\n{OSLO}",
    "broken": call("write", '{"path": "a.py" "content": "x"}') + OSLO,
    "patch": call("patch", json.dumps({"input": FILE["content"]})),
    "broken patch": call("patch", '{"input": "rm -r /tmp/a" "b"}'),
}
SCHEMAS = {"write": {"type": "object", "properties": {key: {"type": "string"} for key in FILE}}, "get_weather": SCHEMA}
CHAT = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
RESPONSES = [{"type": "function", **tool["function"]} for tool in CHAT] + [{"type": "custom", "name": "patch"}]
MESSAGES = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]


@pytest.fixture(scope="module")
def writer():
    return playback.build(REPLIES, "hermes3", template=TEMPLATE)


@pytest.fixture(scope="module")
def eager(writer):
    with serve_model(writer.folder, *PARSERS, "--stream_tool_arguments") as server:
        yield server


@pytest.fixture(params=["cut", "broken"])
def mishap(request, writer):
    """The messages and the token limit of a reply whose first call is not made."""
    is_cut = request.param == "cut"
    return writer.messages("file" if is_cut else "broken"), writer.lengths["file"] // 2 if is_cut else 500


def call_deltas(chunks):
    return [delta for chunk in chunks for delta in chunk["choices"][0]["delta"].get("tool_calls", ())]


def messages_of(server):
    return anthropic.Anthropic(base_url=str(server.http.base_url), api_key="unused", max_retries=0).messages


def test_chat(eager, writer):
    body = {"messages": writer.messages("file"), "tools": CHAT}
    first, *rest = call_deltas(protocols.chat_stream(eager, **body))
    assert first["function"] == {"name": "write", "arguments": ""}
    assert sum(delta["index"] == 0 for delta in rest) > 10

    whole = protocols.chat(eager, **body)["choices"][0]["message"]
    with eager.openai.chat.completions.stream(model=MODEL, **body) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", whole["content"])
    functions = [it.function.model_dump(include={"name", "arguments"}) for it in choice.message.tool_calls]
    assert functions == [it["function"] for it in whole["tool_calls"]]


def test_a_request_overrules_the_server(eager, writer, server, play):
    chunks = protocols.chat_stream(eager, messages=writer.messages("file"), tools=CHAT, stream_tool_arguments=False)
    assert len(call_deltas(chunks)) == 2
    body = {"messages": play.messages("bare call"), "tools": CHAT}
    assert len(call_deltas(protocols.chat_stream(server, **body))) == 1
    assert len(call_deltas(protocols.chat_stream(server, **body, stream_tool_arguments=True))) > 3


def test_one_allowed_call_ends_the_reply(eager, writer):
    chunks = protocols.chat_stream(eager, messages=writer.messages("file"), tools=CHAT, parallel_tool_calls=False)
    assert json.loads("".join(delta["function"]["arguments"] for delta in call_deltas(chunks))) == FILE


def test_langchain_takes_no_unfinished_call_for_valid(eager, mishap):
    messages, limit = mishap
    model = ChatOpenAI(model=MODEL, base_url=str(eager.openai.base_url), api_key="unused", max_tokens=limit)
    first, *rest = model.bind_tools(CHAT).stream(messages)
    reply = sum(rest, first)
    assert [it["name"] for it in reply.invalid_tool_calls] == ["write"]
    assert "write" not in [it["name"] for it in reply.tool_calls]


def test_a_conversation_goes_on_after_an_unfinished_call(eager, mishap):
    messages, limit = mishap
    with eager.openai.chat.completions.stream(model=MODEL, messages=messages, tools=CHAT, max_tokens=limit) as stream:
        said = stream.until_done().current_completion_snapshot.choices[0].message
    assert '"path": "a.py"' in said.content
    with pytest.raises(ValueError):
        json.loads(said.tool_calls[0].function.arguments)
    results = [{"role": "tool", "tool_call_id": it.id, "content": "Invalid JSON."} for it in said.tool_calls]
    assert protocols.chat(eager, messages=[*messages, said.to_dict(), *results], tools=CHAT, max_tokens=1)["choices"]


def test_messages(eager, writer):
    body = {"messages": writer.messages("file"), "max_tokens": 500}
    tools = [MESSAGES[0], MESSAGES[1] | {"eager_input_streaming": False}]
    events = protocols.message_stream(eager, **body, tools=tools)
    deltas = [event["index"] for event in events if event["type"] == "content_block_delta"]
    assert deltas.count(1) > 10 and deltas.count(2) == 1
    with messages_of(eager).stream(model=MODEL, **body, tools=MESSAGES) as stream:
        reply = stream.get_final_message()
    assert reply.stop_reason == "tool_use"
    assert [block.input for block in reply.content[1:]] == [FILE, {"city": "Oslo"}]


def test_a_tool_of_anthropic_s_asks_for_itself(server, play):
    tools = [MESSAGES[1] | {"eager_input_streaming": True}]
    events = protocols.message_stream(server, messages=play.messages("bare call"), tools=tools)
    pieces = [event["delta"]["partial_json"] for event in events if event["type"] == "content_block_delta"]
    assert len(pieces) > 2 and "".join(pieces) == '{"city": "Oslo"}'


def test_anthropic_s_sdk_completes_no_unfinished_call(eager, mishap):
    messages, limit = mishap
    with (
        pytest.raises(ValueError, match="must not be run"),
        messages_of(eager).stream(model=MODEL, messages=messages, tools=MESSAGES, max_tokens=limit) as stream,
    ):
        stream.get_final_message()


@pytest.mark.parametrize(("reply", "field"), [("file", "arguments"), ("patch", "input")])
def test_responses(eager, writer, reply, field):
    body = {"input": writer.messages(reply), "tools": RESPONSES}
    expected = next(item for item in protocols.response(eager, **body)["output"] if field in item)
    events = protocols.response_stream(eager, **body)
    item = next(item for item in events[-1]["response"]["output"] if field in item)
    pieces = [event["delta"] for event in events if event.get("item_id") == item["id"] and "delta" in event]
    assert len(pieces) > 5 and "".join(pieces) == item[field] == expected[field]
    with eager.openai.responses.stream(model=MODEL, **body) as stream:
        assert stream.get_final_response().status == "completed"


def test_an_unfinished_function_item_is_incomplete_and_unreadable(eager, mishap):
    messages, limit = mishap
    with eager.openai.responses.stream(model=MODEL, input=messages, tools=RESPONSES, max_output_tokens=limit) as stream:
        events = list(stream)
    item = next(item for item in events[-1].response.output if item.type == "function_call")
    assert item.status == "incomplete"
    with pytest.raises(ValueError):
        json.loads(item.arguments)
    assert item.id not in [event.item_id for event in events if event.type.endswith("arguments.done")]


def test_an_unfinished_custom_item_is_never_done(eager, writer):
    with eager.openai.responses.stream(model=MODEL, input=writer.messages("broken patch"), tools=RESPONSES) as stream:
        events = list(stream)
    assert [event.item.type for event in events if event.type == "response.output_item.done"] == ["message"]
    assert events[-1].type == "response.incomplete"
