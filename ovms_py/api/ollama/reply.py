"""What /api/chat and /api/generate share: a reply in lines of JSON, and loading and unloading by an empty request."""

import logging
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from fastapi import Response

from io_processing import Content, Event, Reasoning, ToolCall
from io_processing.conversation import Conversation, Message
from ovms_py.api.http.routing import HttpRequest, registry_of
from ovms_py.api.http.streaming import Framing
from ovms_py.api.http.wire import Json, JsonResponse, encode, encode_with
from ovms_py.api.logprobs import token_entry
from ovms_py.api.ollama.errors import error_body
from ovms_py.api.ollama.options import OllamaGeneration
from ovms_py.api.replying import Reply
from ovms_py.errors import InvalidRequest, RequestError
from ovms_py.serving.model import Model
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import ChoiceEvent, Request, TokenLogprob

logger = logging.getLogger(__name__)

_REPLY_SHARE = 8  # up to an eighth of the context is kept free for the reply


def _encoded(line: Json) -> bytes:
    """A chat's `message` comes encoded, so that the digits of its calls stay as the model wrote them."""
    rest = {name: value for name, value in line.items() if name != "message"}
    return encode_with(rest, "message", line["message"]) if "message" in line else encode(line)


class OllamaReply(Reply):
    framing = Framing("application/x-ndjson", lambda line: _encoded(line) + b"\n")

    def __init__(self, body: OllamaGeneration, http: HttpRequest) -> None:
        self.keep_alive, self._body, self._registry = body.keep_alive, body, registry_of(http)
        self.events: list[Event] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0
        self._began = time.perf_counter_ns()

    @abstractmethod
    def fields_of(self, events: Sequence[Event]) -> Json:
        """The fields of a line that hold these events."""

    def closing(self) -> Json:
        """More fields for the last line."""
        return {}

    async def prepare(self, model: LanguageModel, requests: Sequence[Request]) -> Sequence[Request]:
        self._loaded, self.request = time.perf_counter_ns(), requests[0]
        if self._body.truncate:
            profile = await self._registry.describe(self._body.model)
            self.request = await _truncated(self.request, model, profile.context_length)
        return [self.request]

    def heartbeat(self) -> Iterator[Json]:
        yield self._line([])  # Ollama's clients fail on a comment or a blank line

    def add(self, index: int, event: ChoiceEvent) -> Iterator[Json]:
        if isinstance(event, TokenLogprob):
            self._logprobs.append(token_entry(event))
        elif isinstance(event, Content | Reasoning | ToolCall):
            self.events.append(event)
            yield self._line([event]) | self._unsent_logprobs()

    def end(self) -> Iterator[Json]:
        yield self._line([]) | self._unsent_logprobs() | self._summary()

    def fail(self, error: RequestError) -> Iterator[Json]:
        yield dict(error_body(error))

    def whole(self) -> bytes:
        self._logprobs_sent = 0
        return _encoded(self._line(self.events) | self._unsent_logprobs() | self._summary())

    async def load_or_unload(self) -> Response:
        """What a request without a prompt asks for."""
        if self.keep_alive == 0:
            await self._registry.unload(self._body.model)
        else:
            async with self._registry.use(self._body.model, Model, self.keep_alive):
                pass
        reason = "unload" if self.keep_alive == 0 else "load"
        return JsonResponse(_encoded(self._line([]) | {"done": True, "done_reason": reason}))

    def _line(self, events: Sequence[Event]) -> Json:
        return {
            "model": self._body.model,
            "created_at": timestamp(time.time()),
            **self.fields_of(events),
            "done": False,
        }

    def _unsent_logprobs(self) -> Json:
        unsent, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        return {"logprobs": unsent} if unsent else {}

    def _summary(self) -> Json:
        generation, total = self.generation, time.perf_counter_ns() - self._began
        loading, prefill = self._loaded - self._began, int((generation.first_token_seconds or 0) * 1e9)
        return {
            "done": True,
            "done_reason": "length" if generation.finished[0].reason == "length" else "stop",
            "total_duration": total,
            "load_duration": loading,
            "prompt_eval_count": generation.prompt_tokens,
            "prompt_eval_duration": prefill,
            "eval_count": generation.completion_tokens,
            "eval_duration": total - loading - prefill,
            **self.closing(),
            **self.verbose(),
        }


def texts(events: Sequence[Event], content_field: str) -> Json:
    content, thinking = (
        "".join(each.text for each in events if isinstance(each, kind)) for kind in (Content, Reasoning)
    )
    return {content_field: content} | ({"thinking": thinking} if thinking else {})


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


async def _truncated(request: Request, model: LanguageModel, context_length: int | None) -> Request:
    """Ollama's apps send a conversation of any length, and count on the server to leave out its oldest parts.

    What cannot be left out is refused like any other prompt if it does not fit.
    """
    whole = request.prompt
    if not isinstance(whole, Conversation) or not context_length:
        return request
    question, cuts = _cuts(whole.messages)
    room = context_length - min(request.sampling.max_tokens or context_length, context_length // _REPLY_SHARE)

    def kept_from(cut: int) -> list[Message]:
        placed = enumerate(whole.messages)
        return [each for place, each in placed if place >= cut or place == question or each.role == "system"]

    def asking(messages: Sequence[Message]) -> Request:
        return replace(request, prompt=replace(whole, messages=messages))

    least, most = 0, len(cuts) - 1
    while least < most:
        tried = (least + most) // 2 if least else 0  # most conversations fit whole
        fits = await _fits(asking(kept_from(cuts[tried])), model, room)
        least, most = (least, tried) if fits else (tried + 1, most)
    kept = kept_from(cuts[least])
    if left_out := len(whole.messages) - len(kept):
        logger.info(
            "%s: left out the oldest %d of %d messages, to fit the context",
            *(model.settings.name, left_out, len(whole.messages)),
        )
    return asking(kept)


def _cuts(messages: Sequence[Message]) -> tuple[int, list[int]]:
    """The place of the user's last message, and those from which the rest may be kept, the earliest first.

    Whole turns go first, and then the steps of the last turn's tool loop. So no call is parted from its result.
    """
    turns = [place for place, message in enumerate(messages) if message.role == "user"]
    question = max(turns, default=-1)
    steps = [
        place
        for place in range(question + 2, len(messages))
        if messages[place].tool_calls and not messages[place - 1].tool_calls
    ]
    return question, [0, *turns[1:], *steps]


async def _fits(request: Request, model: LanguageModel, room: int) -> bool:
    try:
        return await model.count_tokens(request) <= room
    except InvalidRequest as error:
        if error.code != "context_length_exceeded":
            raise
        return False
