"""A tool that the request forbids is never called, whatever the model writes."""

import pytest

from scripts.support.launcher import MODEL
from scripts.support.processes import wait_until
from tests.end_to_end.api import protocols
from tests.end_to_end.api.script import CHAT_TOOLS, MESSAGES_TOOLS, OSLO, RESPONSES_TOOLS, SCHEMA

WRITTEN = OSLO.replace("⟦", "").replace("⟧", "")
CHAT_TIME, TIME = {"type": "function", "function": {"name": "get_time"}}, {"type": "function", "name": "get_time"}
MESSAGES_TIME = {"name": "get_time", "input_schema": {"type": "object"}}
CRM = {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}]}
WEATHER = {"type": "tool_reference", "name": "get_weather"}
REMOVAL, ADDITION = (
    {"role": "system", "content": [{"type": kind, "tool": WEATHER}]} for kind in ("tool_removal", "tool_addition")
)
FOUND = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [WEATHER]}]}

each_delivery = pytest.mark.parametrize("delivery", ["unary", "whole calls", "pieces"])


def chat_allowing(*tools):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools}}
    return {"tools": [*CHAT_TOOLS, CHAT_TIME], "tool_choice": choice}


def allowing(*tools):
    return {"type": "allowed_tools", "mode": "auto", "tools": tools}


def chat(server, delivery, **body):
    """The text, the name of each call that was as much as begun, and the reason for the end."""
    if delivery == "unary":
        [choice] = protocols.chat(server, **body)["choices"]
        deltas = [choice["message"]]
    else:
        chunks = protocols.chat_stream(server, **body, stream_tool_arguments=delivery == "pieces")
        choice, deltas = chunks[-1]["choices"][0], [chunk["choices"][0]["delta"] for chunk in chunks]
    names = [call["function"]["name"] for delta in deltas for call in delta.get("tool_calls", []) if "id" in call]
    return "".join(delta.get("content") or "" for delta in deltas), names, choice["finish_reason"]


def response(server, delivery, **body):
    if delivery == "unary":
        reply = protocols.response(server, **body)
        items = reply["output"]
    else:
        events = protocols.response_stream(server, **body, stream_tool_arguments=delivery == "pieces")
        reply = events[-1]["response"]
        items = [event["item"] for event in events if event["type"] == "response.output_item.added"]
    text = "".join(part["text"] for item in reply["output"] for part in item.get("content", []))
    return text, [item["name"] for item in items if "call_id" in item], reply["status"]


def message(server, delivery, **body):
    if delivery == "unary":
        end = protocols.message(server, **body)
        blocks = texts = end["content"]
    else:
        events = protocols.message_stream(server, **body, stream_tool_arguments=delivery == "pieces")
        end, blocks = events[-2]["delta"], [event["content_block"] for event in events if "content_block" in event]
        texts = [event["delta"] for event in events if "delta" in event]
    text = "".join(each.get("text", "") for each in texts)
    return text, [block["name"] for block in blocks if block["type"] == "tool_use"], end["stop_reason"]


@each_delivery
@pytest.mark.parametrize(
    "fields",
    [chat_allowing(CHAT_TIME), chat_allowing(), {"tools": CHAT_TOOLS, "tool_choice": "none"}],
    ids=["another", "empty", "none"],
)
def test_in_chat_its_text_is_content(server, play, delivery, fields):
    assert chat(server, delivery, messages=play.messages("bare call"), **fields) == (WRITTEN, [], "stop")


@each_delivery
def test_an_allowed_call_after_it_is_made_and_is_the_first(server, play, delivery):
    body = {"messages": play.messages("two tools"), "parallel_tool_calls": False, **chat_allowing(CHAT_TIME)}
    assert chat(server, delivery, **body) == (WRITTEN, ["get_time"], "tool_calls")


def test_a_name_that_is_in_no_list_is_passed_on(server, play):
    body = {"messages": play.messages("namespace"), **chat_allowing(CHAT_TIME)}
    assert chat(server, "unary", **body) == ("", ["crm__find"], "tool_calls")


def test_it_counts_as_broken(server, play):
    def counts():
        wait_until(lambda: server.metric("ovms_current_graphs") == 0)
        return [server.metric("ovms_tool_calls_total", outcome=outcome) for outcome in ("parsed", "broken")]

    parsed, broken = counts()
    protocols.chat(server, messages=play.messages("bare call"), **chat_allowing(CHAT_TIME))
    assert counts() == [parsed, broken + 1]


@each_delivery
@pytest.mark.parametrize(
    ("reply", "tool", "choice"),
    [
        ("bare call", RESPONSES_TOOLS[0], allowing(TIME)),
        ("bare call", RESPONSES_TOOLS[0] | {"allowed_callers": ["programmatic"]}, "auto"),
        ("custom", {"type": "custom", "name": "apply_patch"}, allowing(TIME)),
        ("search", {"type": "tool_search", "execution": "client"}, allowing(TIME)),
        ("namespace", CRM, allowing(TIME)),
        ("short name", CRM, allowing(TIME)),
    ],
)
def test_in_responses_that_holds_for_each_kind_of_tool(server, play, delivery, reply, tool, choice):
    text, names, status = response(server, delivery, input=play.cue(reply), tools=[tool, TIME], tool_choice=choice)
    assert (names, status) == ([], "completed")
    assert text.startswith("<tool_call>") and text.endswith("</tool_call>")


@pytest.mark.parametrize(
    "allowed", [{"type": "namespace", "name": "crm"}, {"type": "function", "name": "find", "namespace": "crm"}]
)
def test_a_namespace_is_allowed_whole_or_tool_by_tool(server, play, allowed):
    body = {"input": play.cue("namespace"), "tools": [CRM, TIME], "tool_choice": allowing(allowed)}
    assert response(server, "unary", **body) == ("", ["find"], "completed")


@each_delivery
@pytest.mark.parametrize(
    ("history", "about", "is_called"),
    [
        ([REMOVAL], {}, False),
        ([REMOVAL, FOUND], {}, False),
        ([REMOVAL, ADDITION], {}, True),
        ([], {"allowed_callers": ["code_execution_20250825"]}, False),
        ([], {"allowed_callers": ["direct", "code_execution_20250825"]}, True),
    ],
)
def test_in_messages_a_tool_is_withdrawn_or_kept_for_other_callers(server, play, delivery, history, about, is_called):
    messages = [*protocols.user("Hello"), *history, {"role": "assistant", "content": "Hi"}, *play.messages("bare call")]
    reply = message(server, delivery, messages=messages, tools=[MESSAGES_TOOLS[0] | about, MESSAGES_TIME])
    assert reply == (("", ["get_weather"], "tool_use") if is_called else (WRITTEN, [], "end_turn"))


@pytest.mark.parametrize("fields", [chat_allowing(CHAT_TIME), {"tools": CHAT_TOOLS, "tool_choice": "none"}])
def test_ollamas_chat_takes_the_same_tool_choice(server, play, fields):
    body = {"model": MODEL, "messages": play.messages("bare call"), "stream": False, **fields}
    assert server.http.post("/api/chat", json=body).json()["message"] == {"role": "assistant", "content": WRITTEN}
