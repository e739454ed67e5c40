"""Images, attachments and deferred tools, from each protocol's body to the conversation."""

import pytest

from io_processing.conversation import Image
from ovms_py.api.anthropic.messages import MessagesRequest
from ovms_py.api.openai.chat import ChatRequest
from ovms_py.api.openai.responses.items import History
from ovms_py.api.openai.responses.request import ResponsesRequest
from ovms_py.api.openai.responses.tools import Toolbox

URL = "data:image/jpeg;base64,AAAA"
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": "AAAA"}}
HELLO = {"role": "user", "content": "Hello"}


def text(words):
    return {"type": "text", "text": words}


def chat(*messages):
    return ChatRequest(model="m", messages=messages).translate().prompt


def history_of(body, earlier=None):
    return (earlier or History()).then({f"input[{place}]": item for place, item in enumerate(body.input)})


def responses(*items, **fields):
    body = ResponsesRequest(model="m", input=items, **fields)
    history = history_of(body)
    return body.translate(history.messages, Toolbox(body.tools, history.added, history.found)).prompt


def messages(*turns, **fields):
    return MessagesRequest(model="m", messages=turns, **fields).translate().prompt


def result(*content, **fields):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content, **fields}]}


def tools_of(conversation):
    return {tool.name: "found" if tool.deferred else "listed" for tool in conversation.tools}


@pytest.mark.parametrize("role", ["user", "assistant", "system"])
@pytest.mark.parametrize(
    ("protocol", "field", "image"),
    [
        (chat, "messages", {"type": "image_url", "image_url": {"url": URL, "detail": "low"}}),
        (chat, "messages", {"type": "image_url", "image_url": URL}),
        (responses, "input", {"type": "input_image", "image_url": URL, "detail": "auto", "file_id": None}),
        (messages, "messages", IMAGE_BLOCK),
        (messages, "messages", {"type": "image", "source": {"type": "url", "url": URL}}),
    ],
)
def test_an_image_keeps_its_place_in_any_turn(protocol, field, image, role):
    content = [image, text("a"), text("b"), image, text("c")]
    message = protocol({"role": role, "content": content}, HELLO).messages[0]
    assert message.content == "a\nbc"
    assert message.images == [Image(URL, f"{field}[0].content[0]", 0), Image(URL, f"{field}[0].content[3]", 3)]


def test_and_in_a_result():
    parts = [text("Shot."), {"type": "input_image", "image_url": URL}]
    conversations = {
        "messages[0].content[1]": chat({"role": "tool", "content": parts}),
        "input[0].output[1]": responses({"type": "function_call_output", "output": parts}),
        "messages[0].content[0].content[1]": messages(result(text("Shot."), IMAGE_BLOCK)),
    }
    for field, conversation in conversations.items():
        [message] = conversation.messages
        assert (message.role, message.content, message.images) == ("tool", "Shot.", [Image(URL, field, 5)])
    [failed] = messages(result(IMAGE_BLOCK, text("Crashed."), is_error=True)).messages
    assert (failed.content, failed.images[0].at) == ("Error: Crashed.", 7)


def test_stored_images_are_told_from_those_of_later_requests():
    history = History()
    for source in "abc":
        body = ResponsesRequest(
            model="m", input=[{"role": "user", "content": [{"type": "input_image", "image_url": source}]}]
        )
        history = history_of(body, history.with_reply({}))
    images = [image for message in history.messages for image in message.images]
    assert [image.source for image in images] == list("abc") and len({image.field for image in images}) == 3


def test_a_pdf_that_comes_with_a_result_is_left_out():
    turn = result(text("Read."))
    turn["content"].append({"type": "document", "title": "Plan", "source": {"type": "base64", "data": "JVBERi0="}})
    assert messages(turn).messages[1].content == "Title: Plan\n[Left out: a PDF or other file, which you cannot read.]"


def test_a_document_may_hold_text_and_images():
    document = {
        "type": "document",
        "context": "Old",
        "source": {"type": "content", "content": [text("A"), IMAGE_BLOCK]},
    }
    [message] = messages({"role": "user", "content": [document]}).messages
    assert message.content == "Context: Old\nA"
    assert message.images == [Image(URL, "messages[0].content[0].source.content[1]", 14)]


def test_a_deferred_tool_is_listed_if_nothing_could_find_it_or_it_is_demanded():
    plain, deferred = {"name": "a"}, {"name": "b", "defer_loading": True}
    search, both = {"type": "tool_search", "execution": "client"}, {"a": "listed", "b": "listed"}
    assert tools_of(responses(HELLO, tools=[plain, deferred, search])) == {"a": "listed", "tool_search": "listed"}
    assert tools_of(responses(HELLO, tools=[plain, deferred, {"type": "tool_search"}])) == both
    assert tools_of(responses(HELLO, tools=[deferred, search], tool_choice={"name": "b"}))["b"] == "listed"
    assert tools_of(messages(HELLO, tools=[plain, deferred])) == {"a": "listed"}
    assert tools_of(messages(HELLO, tools=[deferred])) == {"b": "listed"}
    assert tools_of(messages(HELLO, tools=[plain, deferred, {"type": "tool_search_tool_bm25_20251119"}])) == both
    assert tools_of(messages(HELLO, tools=[plain, deferred], tool_choice={"type": "tool", "name": "b"})) == both


def test_a_tool_is_described_once_however_often_it_is_found():
    tools = [{"name": "a", "description": "Listed."}, {"name": "b", "description": "Hidden.", "defer_loading": True}]
    conversation = messages(result(*({"type": "tool_reference", "tool_name": name} for name in "abbc")), tools=tools)
    said = conversation.messages[0].content
    assert (said.count("Listed."), said.count("Hidden."), said.count("c is not available")) == (0, 1, 1)
    assert tools_of(conversation) == {"a": "listed", "b": "found"}


def test_a_system_message_adds_and_withdraws_tools():
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": {"name": "c", "description": "New."}},
        },
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "d"}},
    ]
    tools = [{"name": "a"}, {"name": "b", "defer_loading": True}, {"name": "d"}]
    conversation = messages(HELLO, {"role": "system", "content": changes}, tools=tools)
    assert tools_of(conversation) == {"a": "listed", "b": "found", "c": "found"}
    assert "New." in conversation.messages[1].content


@pytest.mark.parametrize(("sent", "level"), [("xhigh", "xhigh"), ("disabled", None)])
def test_codexs_efforts_reach_the_template(sent, level):
    assert responses(HELLO, reasoning={"effort": sent}).template_variables.get("reasoning_effort") == level
