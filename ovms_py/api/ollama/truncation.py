"""Ollama's apps send a conversation of any length, and count on the server to leave out its oldest turns."""

import logging
from dataclasses import replace

from io_processing.conversation import Conversation
from ovms_py.errors import InvalidRequest
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import Request

logger = logging.getLogger(__name__)

_REPLY_SHARE = 8  # up to an eighth of the context is kept free for the reply


async def truncated(request: Request, model: LanguageModel, context_length: int | None) -> Request:
    """A turn begins with a user's message, so no call is parted from its result. System messages all stay.

    So does the last turn, which is refused like any other prompt if it does not fit by itself.
    """
    whole = request.prompt
    if not isinstance(whole, Conversation) or not context_length:
        return request
    starts = [0, *[place for place, message in enumerate(whole.messages) if message.role == "user"][1:]]
    room = context_length - min(request.sampling.max_tokens or context_length, context_length // _REPLY_SHARE)

    def without(turns: int) -> Request:
        kept = [each for place, each in enumerate(whole.messages) if place >= starts[turns] or each.role == "system"]
        return replace(request, prompt=replace(whole, messages=kept))

    least, most = 0, len(starts) - 1
    while least < most:
        turns = (least + most) // 2 if least else 0  # most conversations fit whole
        least, most = (least, turns) if await _fits(without(turns), model, room) else (turns + 1, most)
    if least:
        logger.info(
            "%s: left out the oldest %d of %d turns, to fit the context", model.settings.name, least, len(starts)
        )
    return without(least)


async def _fits(request: Request, model: LanguageModel, room: int) -> bool:
    try:
        return await model.count_tokens(request) <= room
    except InvalidRequest as error:
        if error.code != "context_length_exceeded":
            raise
        return False
