"""Each protocol over plain HTTP, with every reply and event held strictly against its SDK's types."""

import json
from functools import cache

import anthropic.types
import openai.types
import openai.types.chat
import openai.types.responses
from pydantic import BaseModel, TypeAdapter

from scripts.support.launcher import MODEL

EXTENSIONS = {"reasoning_content", "__verbose"}
adapter = cache(TypeAdapter)


def strictly(kind, data):
    """No value is converted, no required field is missing, and no field is unknown to the SDK."""
    assert set(_unknown_fields(adapter(kind).validate_json(json.dumps(data), strict=True))) <= EXTENSIONS, data
    return data


def _unknown_fields(value):
    if isinstance(value, BaseModel):
        yield from value.model_extra or ()
        value = [getattr(value, name) for name in type(value).model_fields]
    for member in value if isinstance(value, list) else ():
        yield from _unknown_fields(member)


def post(server, route, **body):
    return server.http.post(f"/v1/{route}", json={"model": MODEL, **body})


def unary(server, route, **body):
    response = post(server, route, **body)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(server, route, status=400, **body):
    response = post(server, route, **body)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    kind = anthropic.types.ErrorResponse if route.startswith("messages") else dict[str, openai.types.ErrorObject]
    return strictly(kind, response.json())["error"]


def read_events(lines):
    """The data of each event. Comments are skipped, and a name must be the data's type."""
    events, name = [], None
    for line in lines:
        field, _, value = line.partition(": ")
        assert field in ("", "event", "data"), line
        if field == "event":
            name = value
        elif field == "data":
            events.append(value if value == "[DONE]" else json.loads(value))
            assert name == (None if value == "[DONE]" else events[-1].get("type"))
            name = None
    return events


def stream(server, route, **body):
    response = post(server, route, stream=True, **body)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("\n\n")
    events = read_events(response.text.splitlines())  # as careless clients split, at any kind of line break
    if route != "messages":
        assert events.pop() == "[DONE]"
    return events


def chat(server, **body):
    return strictly(openai.types.chat.ChatCompletion, unary(server, "chat/completions", **body))


def chat_stream(server, **body):
    chunks = [strictly(openai.types.chat.ChatCompletionChunk, c) for c in stream(server, "chat/completions", **body)]
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1
    return chunks


def joined_message(chunks, index=0):
    message = {}
    for delta in (choice["delta"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == index):
        for field, piece in delta.items():
            message[field] = piece if message.get(field) is None else message[field] + piece
    for position, call in enumerate(message.get("tool_calls", [])):
        assert call.pop("index") == position
    return message


def completion(server, **body):
    return strictly(openai.types.Completion, unary(server, "completions", **body))


def completion_stream(server, **body):
    chunks = stream(server, "completions", **body)
    for chunk in chunks:  # the SDK has no type for a chunk, whose finish_reason is null until the last
        ended = [choice | {"finish_reason": choice["finish_reason"] or "stop"} for choice in chunk["choices"]]
        strictly(openai.types.Completion, chunk | {"choices": ended})
    return chunks


def response(server, **body):
    return strictly(openai.types.responses.Response, unary(server, "responses", **body))


def response_stream(server, **body):
    events = [strictly(openai.types.responses.ResponseStreamEvent, e) for e in stream(server, "responses", **body)]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events[:2] + [event for event in events[2:] if event["type"] != "response.in_progress"]  # of a slow machine


def message(server, **body):
    return strictly(anthropic.types.Message, unary(server, "messages", **{"max_tokens": 500} | body))


def message_stream(server, **body):
    events = stream(server, "messages", **{"max_tokens": 500} | body)
    return [strictly(anthropic.types.RawMessageStreamEvent, event) for event in events]


def prompt_of(reply):
    return reply["__verbose"]["prompt"]


def user(text):
    return [{"role": "user", "content": text}]
