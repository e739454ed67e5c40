"""Ollama's generate: one turn through the chat template, a text to continue, or the middle of a file."""

import asyncio
import json
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import Response
from pydantic import Field, TypeAdapter

from io_processing import Event
from io_processing.conversation import Conversation, Message
from ovms_py.api import limits
from ovms_py.api.fields import Items, NoCalls, refuse
from ovms_py.api.http.routing import HttpRequest, json_router
from ovms_py.api.http.wire import Json
from ovms_py.api.ollama.options import OllamaGeneration, images_of
from ovms_py.api.ollama.reply import OllamaReply, texts
from ovms_py.api.replying import respond
from ovms_py.errors import invalid
from ovms_py.processor.infill import Infill
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import Request

router = json_router()

_Turn = tuple[Literal["system", "user", "assistant"], str]
_TURNS: TypeAdapter[list[_Turn]] = TypeAdapter(Annotated[Items[_Turn], Field(max_length=limits.MESSAGES)])


class OllamaGenerate(OllamaGeneration):
    prompt: str = ""
    suffix: str = Field("", description="The text after the cursor. The model writes what belongs before it.")
    system: str = ""
    images: Items[str] = Field([], description="In base64.")
    raw: bool = Field(False, description="Continue the prompt as it is, without the chat template.")
    context: Items[int] = Field([], description="From the previous reply, to go on with its conversation.")
    tool_choice: NoCalls = "auto"
    template: Annotated[None, refuse("a template is never taken from a request; use raw: true")] = None

    def translate(self) -> Request:
        if self.raw or self.suffix:
            cause = "a suffix" if self.suffix else "raw: true"
            for field in ("system", "images", "context"):
                if getattr(self, field):
                    raise invalid(field, f"it needs the chat template, which {cause} leaves out")
            return self.request(Infill(self.prompt, self.suffix) if self.suffix else self.prompt)
        messages = _unpacked(self.context)
        if self.system:
            messages = [Message("system", self.system), *(each for each in messages if each.role != "system")]
        messages.append(Message("user", self.prompt, images=images_of(self.images, "images")))
        return self.request(self.conversation(messages, self.thinking_variables()))


class GenerateReply(OllamaReply):
    async def prepare(self, model: LanguageModel, requests: Sequence[Request]) -> Sequence[Request]:
        """A base model has no chat template. It continues a lone prompt, for which editors often omit `raw`."""
        match requests[0].prompt:
            case Conversation([Message(content=text, images=[])]) if not model.processor.builders:
                requests = [replace(requests[0], prompt=text)]
        return await super().prepare(model, requests)

    def fields_of(self, events: Sequence[Event]) -> Json:
        return texts(events, "response")

    def closing(self) -> Json:
        if not isinstance(conversation := self.request.prompt, Conversation):
            return {}
        answer = Message("assistant", self.fields_of(self.events)["response"])
        return {"context": _packed([*conversation.messages, answer])}


def _packed(messages: Sequence[Message]) -> tuple[int, ...]:
    """Apps only hand `context` back. It holds the turns and not tokens, so that the template can write them anew."""
    text = json.dumps([(message.role, message.content) for message in messages]).encode()
    text += b" " * (-len(text) % 4)
    return struct.unpack(f">{len(text) // 4}i", text)


def _unpacked(context: Sequence[int]) -> list[Message]:
    try:
        turns = _TURNS.validate_json(struct.pack(f">{len(context)}i", *context)) if context else []
    except (ValueError, struct.error):
        raise invalid("context", "it must be the whole context of an earlier reply from this server") from None
    return [Message(role, content) for role, content in turns]


@router.post("/generate", responses=GenerateReply.framing.responses)
async def ollama_generate(body: OllamaGenerate, http: HttpRequest) -> Response:
    """The answer to a prompt. Without one, loads the model, or with `keep_alive: 0` unloads it."""
    reply = GenerateReply(body, http)
    if not (body.prompt or body.suffix or body.images):
        return await reply.load_or_unload()
    return await respond(http, body.model, [await asyncio.to_thread(body.translate)], reply)
