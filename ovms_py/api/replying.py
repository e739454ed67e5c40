"""From a model's events to a reply, in any protocol. A unary reply is the stream, joined."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace

from fastapi import Response

from ovms_py.api.http.routing import HttpRequest, registry_of, settings_of
from ovms_py.api.http.streaming import EventStream, Framing
from ovms_py.api.http.wire import Json, JsonResponse
from ovms_py.api.logprobs import bounded
from ovms_py.errors import RequestError
from ovms_py.text.generation import Generation
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import ChoiceEvent, Request


class Reply(ABC):
    """A protocol's view of one reply. Each step gives the events to stream, and remembers what `whole` needs."""

    framing: Framing
    can_stream_arguments = False
    keep_alive: float | None = None  # idle seconds until the model unloads, if the client has a say in it
    # `respond` sets these two before `start`.
    generation: Generation
    is_verbose: bool

    async def prepare(self, model: LanguageModel, requests: Sequence[Request]) -> Sequence[Request]:
        """A chance to change the requests once their model is loaded."""
        return requests

    def start(self) -> Iterable[Json]:
        return ()

    def heartbeat(self) -> Iterable[Json]:
        """What to send after a silence, for clients that count only events as signs of life."""
        return ()

    @abstractmethod
    def add(self, index: int, event: ChoiceEvent) -> Iterable[Json]: ...

    @abstractmethod
    def end(self) -> Iterable[Json]: ...

    @abstractmethod
    def fail(self, error: RequestError) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> Json | bytes: ...

    def verbose(self) -> Json:
        """The field that --verbose_response adds: the first prompt, and the first choice as the model wrote it."""
        if not self.is_verbose:
            return {}
        content = self.generation.processor.vocabulary.text(*self.generation.finished[0].tokens)
        return {"__verbose": {"prompt": self.generation.prompts[0].text, "content": content}}


async def respond(http: HttpRequest, model_name: str, requests: Sequence[Request], reply: Reply) -> Response:
    if reply.can_stream_arguments and settings_of(http).stream_tool_arguments:
        requests = [replace(request, stream_arguments=request.stream_arguments is not False) for request in requests]

    async def generate(send: Callable[[Iterable[Json]], Awaitable[None]]) -> None:
        async with (
            registry_of(http).use(model_name, LanguageModel, reply.keep_alive) as model,
            model.generate(
                *bounded(await reply.prepare(model, requests), model.processor.context_length)
            ) as generation,
        ):
            reply.generation, reply.is_verbose = generation, settings_of(http).verbose_response
            await send(reply.start())
            async for index, event in generation:
                await send(reply.add(index, event))
            await send(reply.end())

    if requests[0].stream:
        return EventStream(lambda stream: generate(stream.send), reply.framing, reply.heartbeat, on_error=reply.fail)
    await generate(_discard)
    return JsonResponse(reply.whole())


async def _discard(events: Iterable[Json]) -> None:
    for _ in events:  # each step is a generator, which does nothing until it is iterated
        pass
