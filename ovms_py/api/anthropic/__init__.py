"""Anthropic's Messages API."""

import asyncio

from fastapi import Response

from ovms_py.api.anthropic.messages import MessagesReply
from ovms_py.api.anthropic.messages_request import MessagesRequest
from ovms_py.api.http.routing import CurrentRegistry, CurrentSettings, json_router
from ovms_py.api.http.wire import JsonResponse
from ovms_py.api.openai import schemas
from ovms_py.api.replying import respond
from ovms_py.text.language_model import LanguageModel

router = json_router()


@router.post("/messages", responses=schemas.replies(schemas.Message, streams=True))
async def create_message(body: MessagesRequest, registry: CurrentRegistry, settings: CurrentSettings) -> Response:
    """The next message of a conversation, as blocks of thinking, text and tool use."""
    request = await asyncio.to_thread(body.translate)
    return await respond(registry, [request], MessagesReply(body.model, verbose=settings.verbose_response))


@router.post("/messages/count_tokens", responses=schemas.replies(schemas.TokenCount))
async def count_message_tokens(body: MessagesRequest, registry: CurrentRegistry) -> Response:
    """How many tokens the prompt of this request has, its tools included."""
    request = await asyncio.to_thread(body.translate)
    async with registry.use(body.model, LanguageModel) as model:
        return JsonResponse({"input_tokens": await model.count_tokens(request)})
