"""Ollama's chat."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Annotated, Literal

from fastapi import Response
from pydantic import BeforeValidator, Field

from io_processing import Event, ToolCall
from io_processing.conversation import Message, Role
from ovms_py.api import limits
from ovms_py.api.fields import ChatToolChoice, Function, Items, with_chat_tools
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.routing import HttpRequest, json_router
from ovms_py.api.http.wire import Json, encode, encode_with, one_line
from ovms_py.api.ollama.options import OllamaGeneration, images_of
from ovms_py.api.ollama.reply import OllamaReply, texts
from ovms_py.api.replying import respond
from ovms_py.text.request import Request

router = json_router()


class OllamaCalledFunction(RequestModel):
    name: str
    arguments: Json | str = ""


class OllamaCall(RequestModel):
    id: str = ""
    function: OllamaCalledFunction

    def call(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(self.function.name, text, self.id)


class OllamaMessage(RequestModel):
    role: Annotated[Role, BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role)]
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field([], description="In base64.")
    tool_calls: Items[OllamaCall] = Field([])
    tool_name: str = ""
    tool_call_id: str = ""

    def message(self, field: str) -> Message:
        calls, images = [past.call() for past in self.tool_calls], images_of(self.images, f"{field}.images")
        return Message(self.role, self.content, self.thinking, calls, self.tool_call_id, self.tool_name, images=images)


class OllamaTool(RequestModel):
    type: Literal["function", ""] = "function"
    function: Function


class OllamaChat(OllamaGeneration):
    messages: Items[OllamaMessage] = Field([], max_length=limits.MESSAGES)
    tools: Items[OllamaTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ChatToolChoice = Field("auto", description="As in OpenAI's chat.")

    def translate(self) -> Request:
        """A last message that is the assistant's is continued."""
        messages = list(_paired([each.message(f"messages[{place}]") for place, each in enumerate(self.messages)]))
        prefill = messages[-1].role == "assistant" and not messages[-1].tool_calls
        if prefill and not messages[-1].content:  # an app's empty placeholder for the reply
            messages, prefill = messages[:-1], False
        request = self.request(self.conversation(messages, self.thinking_variables(), prefill=prefill))
        return with_chat_tools(request, [tool.function.tool() for tool in self.tools], self.tool_choice)


def _paired(messages: Sequence[Message]) -> Iterator[Message]:
    """Ids are optional on both sides. A result answers the call with its id, or else the next one to its tool."""
    spare_ids = (f"call{number:05}" for number in count(1))
    waiting: list[ToolCall] = []
    for message in messages:
        if message.role == "tool":
            candidates = waiting[: limits.TOOLS]
            call = min(candidates, key=lambda c: (c.id != message.tool_call_id, c.name != message.name), default=None)
            if call:
                waiting.remove(call)
            yield replace(message, tool_call_id=call.id) if call else message
        else:
            calls = [replace(call, id=call.id or next(spare_ids)) for call in message.tool_calls]
            waiting = list(calls)
            yield replace(message, tool_calls=calls)


class ChatReply(OllamaReply):
    def fields_of(self, events: Sequence[Event]) -> Json:
        message = {"role": "assistant", **texts(events, "content")}
        if not (calls := [event for event in events if isinstance(event, ToolCall)]):
            return {"message": encode(message)}
        first = sum(isinstance(event, ToolCall) for event in self.events) - len(calls)
        encoded = b",".join(_encoded_call(index, call) for index, call in enumerate(calls, first))
        return {"message": encode_with(message, "tool_calls", b"[%b]" % encoded)}


def _encoded_call(index: int, call: ToolCall) -> bytes:
    function = encode_with({"index": index, "name": call.name}, "arguments", one_line(call.arguments))
    return encode_with({"id": call.id}, "function", function)


@router.post("/chat", responses=ChatReply.framing.responses)
async def ollama_chat(body: OllamaChat, http: HttpRequest) -> Response:
    """The next message of a conversation. Without messages, loads the model, or with `keep_alive: 0` unloads it."""
    reply = ChatReply(body, http)
    if not body.messages:
        return await reply.load_or_unload()
    return await respond(http, body.model, [await asyncio.to_thread(body.translate)], reply)
