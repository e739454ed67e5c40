"""The Messages API, exactly."""

from itertools import groupby

import anthropic.types
import pytest

from tests.end_to_end.api.protocols import message, message_stream, post, prompt_of, refusal, strictly, unary, user
from tests.end_to_end.api.script import DIGITS, MESSAGES_TOOLS

HELLO = user("Hello")


def test_events_come_in_order(server, play):
    events = message_stream(server, messages=play.messages("everything"), tools=MESSAGES_TOOLS)
    blocks = [(f"content_block_{step}", index) for index in range(4) for step in ("start", "delta", "stop")]
    order = [key for key, _ in groupby((event["type"], event.get("index")) for event in events)]
    assert order == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert events[0]["message"]["usage"]["input_tokens"] > 0
    assert events[-2]["delta"] == {"stop_reason": "tool_use", "stop_sequence": None}
    assert events[-2]["usage"]["output_tokens"] == play.lengths["everything"] + 1


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "One, two, three. Done.", "end_turn", None),
        ({"max_tokens": 2}, "One,", "max_tokens", None),
        ({"stop_sequences": ["four", ", thr"]}, "One, two", "stop_sequence", ", thr"),
    ],
)
def test_the_stop_reason(server, play, fields, text, reason, sequence):
    reply = message(server, messages=play.messages("text"), **fields)
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (text, reason, sequence)


def test_input_keeps_its_digits(server, play):
    assert f'"input":{DIGITS}' in post(server, "messages", messages=play.messages("digits"), tools=MESSAGES_TOOLS).text


def test_a_reply_sent_back_reaches_the_prompt_with_its_results_first(server, play):
    asked = play.messages("everything")
    reply = message(server, messages=asked, tools=MESSAGES_TOOLS)
    _, text, oslo, lima = reply["content"]
    results = [
        {"type": "text", "text": "Here."},
        {"type": "tool_result", "tool_use_id": oslo["id"], "content": [{"type": "text", "text": "rain"}]},
        {"type": "tool_result", "tool_use_id": lima["id"], "content": "timeout", "is_error": True},
    ]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    turns = [*asked, {"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]
    calls = "".join(f'{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Lima"))
    assert prompt_of(message(server, system=system, messages=turns)) == (
        f"system: Be brief.\nuser: {play.cue('everything')}\nassistant: (Two cities.) {text['text']}{calls}\n"
        "tool: rain\ntool: Error: timeout\nuser: Here.\nassistant:\n"
    )


def test_an_empty_reply_is_accepted_back(server, play):
    content = message(server, messages=play.messages("nothing"))["content"]
    assert content == []
    assert "user: Well?" in prompt_of(
        message(server, messages=[*HELLO, {"role": "assistant", "content": content}, *user("Well?")])
    )


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "Thinking: True "),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, "Thinking: True high"),
        ({"thinking": {"type": "disabled"}}, "Thinking: False low"),  # the nearest to none that the template knows
    ],
)
def test_thinking_becomes_template_variables(server, fields, line):
    assert prompt_of(message(server, messages=HELLO, **fields)).splitlines()[0] == line


@pytest.mark.parametrize(
    ("reply", "choice", "calls"),
    [
        ("everything", {"type": "auto"}, 2),
        ("everything", {"type": "auto", "disable_parallel_tool_use": True}, 1),
        ("everything", {"type": "none"}, 0),
        ("answer", {"type": "any", "disable_parallel_tool_use": True}, 1),
        ("answer", {"type": "tool", "name": "get_time", "disable_parallel_tool_use": True}, 1),
    ],
)
def test_tool_choice(server, play, reply, choice, calls):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = MESSAGES_TOOLS if reply == "everything" else [{"name": "get_time", "input_schema": schema}]
    content = message(server, messages=play.messages(reply), tools=tools, tool_choice=choice)["content"]
    assert [block["type"] for block in content].count("tool_use") == calls


def test_an_output_format_is_enforced(server, play):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    config = {"format": {"type": "json_schema", "schema": schema}}
    _, block = message(server, messages=play.messages("answer"), output_config=config)["content"]
    assert "".join(block["text"].split()) == '{"a":1}'


def test_count_tokens_counts_the_prompt_that_would_be_used(server):
    tools = [*MESSAGES_TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    body = {"system": "Be brief.", "messages": HELLO, "tools": tools}
    count = strictly(anthropic.types.MessageTokensCount, unary(server, "messages/count_tokens?beta=true", **body))
    reply = message(server, **body)
    assert count["input_tokens"] == reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]
    assert "get_weather" in prompt_of(reply) and "web_search" not in prompt_of(reply)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": user([{"type": "image", "source": {}}])}, "messages[0].content[0].source.data"),
        ({"messages": user([{"type": "tool_use", "id": "a", "name": "f", "input": {}}])}, "messages[0]"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": MESSAGES_TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
)
def test_errors_have_this_protocols_shape(server, fields, field):
    error = refusal(server, "messages", **{"messages": HELLO, "stream": True} | fields)
    assert error["type"] == "invalid_request_error" and error["message"].startswith(f"{field}: ")


@pytest.mark.parametrize("route", ["messages", "messages/count_tokens"])
def test_an_unknown_model_is_not_found(server, route):
    assert refusal(server, route, 404, model="other", messages=HELLO)["type"] == "not_found_error"
