"""A loaded model, whatever its kind: one version of its files, and the worker that runs them."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from ovms_py.engine.protocol import Load, Output, PartialText, Task
from ovms_py.engine.scheduler import Delivery, Job
from ovms_py.engine.supervisor import Engine
from ovms_py.errors import Overloaded, RequestError, Unavailable
from ovms_py.kinds import Kind
from ovms_py.memory import MemoryShare
from ovms_py.model_files.fingerprint import Fingerprint
from ovms_py.model_files.folder import ModelFolder
from ovms_py.processor import Processor, read_processor
from ovms_py.settings import ModelSettings, ServerSettings

T = TypeVar("T")

_TOKENIZING = ThreadPoolExecutor(4, "tokenizing")  # apart, so that large prompts never delay a load or a restart
_MOST_TOKENIZING = 512


class FilesChanged(Unavailable):
    """A request needs a file that is no longer the one that its model was loaded from."""


@dataclass(frozen=True)
class ModelVersion:
    """One reading of a model's files. The server, the worker and the grammar pre-flight must all have the same."""

    settings: ModelSettings
    fingerprint: Fingerprint
    folder: ModelFolder
    draft: ModelFolder | None
    processor: Processor | None

    @classmethod
    def read(cls, fingerprint: Fingerprint) -> "ModelVersion":
        """Blocks, and raises SetupError."""
        settings = fingerprint.model
        folder, draft = ModelFolder(settings.path), ModelFolder(settings.draft.path) if settings.draft else None
        for each in filter(None, (folder, draft)):
            _ = each.digest  # here it costs nothing, as the fingerprint has just read the files
        return cls(settings, fingerprint, folder, draft, processor_of(settings, folder))


def processor_of(settings: ModelSettings, folder: ModelFolder) -> Processor | None:
    """Blocks, and raises SetupError."""
    return None if settings.kind.is_speech else read_processor(settings, folder)


@dataclass(frozen=True)
class KnownPrompt:
    """A prompt to warm. It is not yet rendered, as the next worker may come with another template or tokenizer."""

    content: object = field(repr=False)  # for `Model.warm`
    key: bytes  # equal for equal contents
    size: int  # in characters
    origin: str = ""  # its place in the operator's file


class InFlight:
    """A count of the requests that are using something."""

    def __init__(self) -> None:
        self.count = 0
        self._gone = asyncio.Event()
        self._is_awaited = True

    @contextmanager
    def one_more(self) -> Iterator[None]:
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1
            self._gone.set()

    async def wait_until_none(self) -> None:
        while self.count and self._is_awaited:
            self._gone.clear()
            await self._gone.wait()

    def stop_waiting(self) -> None:
        """From now on, `wait_until_none` returns at once."""
        self._is_awaited = False
        self._gone.set()


class Model:
    kind: ClassVar[Kind]

    def __init__(self, version: ModelVersion, server: ServerSettings) -> None:
        self.version, self.settings = version, version.settings
        self.engine = Engine(self.settings.name, server)
        self.in_flight = InFlight()
        self.started = time.monotonic()
        self.on_prompt: Callable[[KnownPrompt], None] | None = None  # told of each that a request brings
        self._tokenizing = InFlight()

    @property
    def processor(self) -> Processor:
        assert self.version.processor, "a speech model has none"
        return self.version.processor

    async def start(self, memory: MemoryShare) -> None:
        """Return once the worker has answered a trial request, or raise SetupError."""
        version = self.version
        context_length = version.processor.context_length if version.processor else None
        await self.engine.start(Load(self.settings, version.folder, version.draft, context_length, memory))
        self.started = time.monotonic()

    @property
    def can_warm(self) -> bool:
        """Once it has started: whether a prompt that it reads ahead of time stays in a prefix cache."""
        return False

    def warm(self, prompt: KnownPrompt) -> AsyncGenerator[bool, None]:
        """Put `prompt` in the prefix cache, in short steps, and yield True between them. Raises RequestError."""
        raise NotImplementedError

    async def tokenizing(self, work: Callable[[], T]) -> T:
        """Run `work`, which renders or encodes a client's text, off the event loop."""
        if self._tokenizing.count >= _MOST_TOKENIZING:
            raise Overloaded("Too many prompts are waiting to be tokenized. Try again shortly.", code="queue_full")
        with self._tokenizing.one_more():
            return await asyncio.get_running_loop().run_in_executor(_TOKENIZING, work)

    async def outputs(self, task: Task, *, is_first: bool) -> AsyncGenerator[Output, None]:
        """Of one job, which closing this cancels. A full queue refuses only a request's first. Raises RequestError."""
        deliveries: asyncio.Queue[Delivery] = asyncio.Queue()
        scheduler, job = self.engine.available(), Job(task, deliveries.put_nowait)
        (scheduler.submit if is_first else scheduler.enqueue)(job)
        try:
            while isinstance(output := await deliveries.get(), PartialText):
                yield output
        finally:
            scheduler.cancel(job)
        if isinstance(output, RequestError):
            raise output
        yield output

    async def run(self, task: Task, *, is_first: bool) -> Output:
        """A job with one output."""
        (output,) = [output async for output in self.outputs(task, is_first=is_first)]
        return output

    async def aclose(self) -> None:
        await self.engine.aclose()
