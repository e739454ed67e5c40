"""Anthropic's Messages API."""

import asyncio

from fastapi import Response
from typing_extensions import TypedDict

from ovms_py.api.anthropic.messages_reply import MessageObject, MessagesReply
from ovms_py.api.anthropic.messages_request import MessagesRequest
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.wire import JsonResponse
from ovms_py.api.replying import respond
from ovms_py.text.language_model import LanguageModel

router = json_router()


class TokenCount(TypedDict):
    input_tokens: int


@router.post("/messages", response_model=MessageObject, responses=MessagesReply.framing.responses)
async def create_message(body: MessagesRequest, http: HttpRequest) -> Response:
    """The next message of a conversation, as blocks of thinking, text and tool use."""
    request = await asyncio.to_thread(body.translate)
    return await respond(http, body.model, [request], MessagesReply(body.model))


@router.post("/messages/count_tokens", response_model=TokenCount)
async def count_message_tokens(body: MessagesRequest, http: HttpRequest) -> Response:
    """How many tokens the prompt of this request has, its tools included."""
    request = await asyncio.to_thread(body.translate)
    async with registry_of(http).use(body.model, LanguageModel) as model:
        return JsonResponse(TokenCount(input_tokens=await model.count_tokens(request)))
