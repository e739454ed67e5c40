"""From a model's events to a reply, in any protocol. A unary reply is the stream, joined."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass

from fastapi import Response

from io_processing import OutputFormat
from io_processing.vocabulary import Vocabulary
from ovms_py.api.http.failures import expected
from ovms_py.api.http.streaming import DONE, EventStream, frame
from ovms_py.api.http.wire import Json, JsonResponse
from ovms_py.errors import RequestError
from ovms_py.serving.registry import Registry
from ovms_py.text.choice import ChoiceEvent
from ovms_py.text.generation import Generation
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import Finished, Request


@dataclass(frozen=True)
class Usage:
    prompt: int
    completion: int
    reasoning: int


class Reply(ABC):
    """A protocol's view of one reply. Each step gives the events to stream, and remembers what `whole` needs."""

    ends_with_done = True
    generations: Sequence[Generation]  # one for each prompt; set before `start`
    vocabulary: Vocabulary  # likewise
    output_format: OutputFormat  # likewise

    def __init__(self, model: str, *, verbose: bool) -> None:
        self.model = model
        self.finished: dict[int, Finished] = {}
        self._verbose = verbose

    def start(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def add(self, index: int, event: ChoiceEvent) -> Iterable[Json]: ...

    @abstractmethod
    def end(self) -> Iterable[Json]: ...

    @abstractmethod
    def fail(self, error: RequestError) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> Json | bytes: ...

    def usage(self) -> Usage:
        return Usage(
            prompt=sum(len(generation.prompt.ids) for generation in self.generations),
            completion=sum(end.completion_tokens for end in self.finished.values()),
            reasoning=sum(end.reasoning_tokens for end in self.finished.values()),
        )

    def verbose(self) -> Json:
        """The field that --verbose_response adds: the first prompt, and the first choice as the model wrote it."""
        if not self._verbose or 0 not in self.finished:
            return {}
        content = self.vocabulary.text(*self.finished[0].tokens)
        return {"__verbose": {"prompt": self.generations[0].prompt.text, "content": content}}


async def respond(registry: Registry, requests: Sequence[Request], reply: Reply) -> Response:
    """The choices of several requests are numbered through, in the order of the requests."""
    if requests[0].stream:
        return EventStream(_streaming(registry, requests, reply))
    async with _generating(registry, requests, reply) as events:
        async for _ in events:
            pass
    return JsonResponse(reply.whole())


@asynccontextmanager
async def _streaming(
    registry: Registry, requests: Sequence[Request], reply: Reply
) -> AsyncIterator[AsyncIterator[bytes]]:
    async with _generating(registry, requests, reply) as events, aclosing(_frames(events, reply)) as frames:
        yield frames


async def _frames(events: AsyncIterator[Json], reply: Reply) -> AsyncGenerator[bytes]:
    try:
        async for event in events:
            yield frame(event)
    except Exception as error:  # the status has been sent, so only an event can tell
        for event in reply.fail(expected(error)):
            yield frame(event)
    if reply.ends_with_done:
        yield DONE


@asynccontextmanager
async def _generating(
    registry: Registry, requests: Sequence[Request], reply: Reply
) -> AsyncIterator[AsyncIterator[Json]]:
    async with AsyncExitStack() as stack:
        model = await stack.enter_async_context(registry.use(reply.model, LanguageModel))
        reply.vocabulary, reply.output_format = model.dialect.vocabulary, model.dialect.output_format
        reply.generations = [await stack.enter_async_context(model.generate(request)) for request in requests]
        events: AsyncIterable[tuple[int, ChoiceEvent]] = reply.generations[0]
        if len(requests) > 1:
            events = await stack.enter_async_context(aclosing(_interleaved(reply.generations, requests[0].n)))
        yield await stack.enter_async_context(aclosing(_translated(events, reply)))


async def _translated(events: AsyncIterable[tuple[int, ChoiceEvent]], reply: Reply) -> AsyncGenerator[Json]:
    for data in reply.start():
        yield data
    async for index, event in events:
        if isinstance(event, Finished):
            reply.finished[index] = event
        for data in reply.add(index, event):
            yield data
    for data in reply.end():
        yield data


async def _interleaved(generations: Sequence[Generation], n: int) -> AsyncGenerator[tuple[int, ChoiceEvent]]:
    """The events of all, as they come. None is left unread, for it is in reading that a stop string is found."""
    streams = [aiter(generation) for generation in generations]
    reading = {asyncio.ensure_future(anext(stream, None)): number for number, stream in enumerate(streams)}
    try:
        while reading:
            done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                number = reading.pop(task)
                if step := task.result():
                    reading[asyncio.ensure_future(anext(streams[number], None))] = number
                    yield number * n + step[0], step[1]
    finally:
        for task in reading:
            task.cancel()
        await asyncio.gather(*reading, return_exceptions=True)
