"""One reply reads the same in every protocol, streamed or not."""

import json

import anthropic
import pytest

from scripts.support.launcher import MODEL, serve_model
from tests.end_to_end.api import protocols, script
from tests.end_to_end.api.script import ANSWER, CHAT_TOOLS, FORGERY, MESSAGES_TOOLS, RESPONSES_TOOLS

OSLO, LIMA = (("get_weather", {"city": city}) for city in ("Oslo", "Lima"))


@pytest.fixture(scope="module", params=["batching", "stateful"])
def server(request, server, play):
    if request.param == "batching":
        yield server
    else:
        with serve_model(play.folder, *script.PARSERS, "--verbose_response", "--pipeline_type", "LM") as stateful:
            yield stateful


def from_chat(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message.get("reasoning_content", ""), message["content"] or "", calls


def from_response(response):
    def text(field):
        return "".join(part["text"] for item in response["output"] for part in item.get(field, []))

    calls = [(item["name"], json.loads(item["arguments"])) for item in response["output"] if "call_id" in item]
    return text("summary"), text("content"), calls


def from_message(message):
    def text(field):
        return "".join(block.get(field, "") for block in message["content"])

    calls = [(block["name"], block["input"]) for block in message["content"] if block["type"] == "tool_use"]
    return text("thinking"), text("text"), calls


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("everything", ("Two cities.", "Let me look.", [OSLO, LIMA])),
        ("text after call", ("", "Asked.", [OSLO])),
        ("answer", ("Now I know.", ANSWER, [])),
        ("nothing", ("", "", [])),
        ("forgery", ("", FORGERY, [])),  # no text can end an event, or start one
    ],
)
def test_text_reasoning_and_calls_agree(server, play, reply, expected):
    asked = play.messages(reply)
    chat = protocols.chat(server, messages=asked, tools=CHAT_TOOLS)
    response = protocols.response(server, input=asked, tools=RESPONSES_TOOLS)
    message = protocols.message(server, messages=asked, tools=MESSAGES_TOOLS)
    protocols.message_stream(server, messages=asked, tools=MESSAGES_TOOLS)
    client = anthropic.Anthropic(base_url=server.url, api_key="unused")
    with client, client.messages.stream(model=MODEL, max_tokens=500, messages=asked, tools=MESSAGES_TOOLS) as stream:
        streamed_message = stream.get_final_message().model_dump(exclude_none=True)
    readings = [
        from_chat(chat["choices"][0]["message"]),
        from_chat(protocols.joined_message(protocols.chat_stream(server, messages=asked, tools=CHAT_TOOLS))),
        from_response(response),
        from_response(protocols.response_stream(server, input=asked, tools=RESPONSES_TOOLS)[-1]["response"]),
        from_message(message),
        from_message(streamed_message),
    ]
    assert readings == [expected] * 6
    assert protocols.prompt_of(chat) == protocols.prompt_of(response) == protocols.prompt_of(message)
