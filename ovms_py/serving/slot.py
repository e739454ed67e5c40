"""One model's life in memory: load, use, unload when idle, drain."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import chain, repeat
from pkgutil import resolve_name

from ovms_py.dialect import load_dialect
from ovms_py.engine.process import resident_bytes
from ovms_py.engine.snapshot import Fingerprint, Origin, Snapshot, take_snapshot
from ovms_py.errors import SetupError, Unavailable
from ovms_py.serving.budget import MemoryBudget
from ovms_py.serving.model import Model
from ovms_py.serving.reports import Profile, Running, profile_of, read_profile
from ovms_py.serving.room import Room
from ovms_py.settings import ModelSettings, ServerSettings

logger = logging.getLogger(__name__)

_LOADS_OF_CHANGING_FILES = 3
_FOR_EVER = 2**32  # seconds


def retry_pauses() -> Iterator[float]:
    """In seconds. A load can fail for a passing reason, such as a late driver."""
    return chain((10, 20, 40, 80, 160, 320), repeat(600))


class Slot:
    def __init__(
        self,
        settings: ModelSettings,
        files: Snapshot,
        server: ServerSettings,
        room: Room,
        budget: MemoryBudget,
        renew: Callable[["Slot"], Awaitable[None]],
    ) -> None:
        """`renew` is to replace the slot, when its model needs files that are no longer there."""
        self.name, self.settings = settings.name, settings
        self.files = files  # as they were before the last load
        self.fingerprint: Fingerprint | None = None  # of the last version that loaded, here or in the slot before
        self._budget = budget
        self.created = int(time.time())
        self.last_used = time.monotonic()
        self.model: Model | None = None
        self.error: str | None = None  # why the last load failed
        self.has_loaded = False  # ever
        self._server, self._room, self._renew = server, room, renew
        self._retry_pauses = retry_pauses()
        self._users = 0
        self._unused = asyncio.Event()
        self._unused.set()
        self._keep_alive: float | None = None  # a client's choice, which lasts until the model is unloaded
        self._is_unwanted = False
        self._profile: tuple[Snapshot, Profile] | None = None
        self._describing = asyncio.Lock()
        self._loading: asyncio.Task[None] | None = None
        self._unloading: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None  # for unloading
        self._retry: asyncio.TimerHandle | None = None

    @property
    def is_loading(self) -> bool:
        return self._loading is not None and not self._loading.done()

    @property
    def is_idle(self) -> bool:
        return not (self._users or self.is_loading)

    async def load(self) -> None:
        """Sets `model` or `error`. Callers share one load, and one that gives up does not cancel it."""
        if self.model is None:
            await asyncio.wait([self._start_loading()])

    async def unload(self) -> bool:
        """Whether the model is out of memory. One that is in use goes as soon as it is idle."""
        if not self.is_idle:
            self._is_unwanted = True
            return False
        await self._unload()
        return True

    async def is_outdated(self) -> bool:
        if self.model and self.fingerprint:
            return bool(await asyncio.to_thread(self.fingerprint.changed))
        return await take_snapshot(self.settings) != self.files

    @asynccontextmanager
    async def use(self, keep_alive: float | None = None) -> AsyncIterator[Model]:
        self._users += 1
        self._unused.clear()
        self._stop_idling()
        if keep_alive is not None:
            self._keep_alive = keep_alive
        try:
            if not self.error:
                await self.load()
            if self.model is None:
                cause = self.error or "the server is shutting it down"
                raise Unavailable(f"The model {self.name} did not load: {cause}", code="model_not_loaded")
            yield self.model
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()
                self._start_idling()

    async def describe(self) -> Profile:
        """A tokenizer is slow to read, so the answer is kept until the files change."""
        if self.model:
            return self._profile_of(self.model)
        async with self._describing:
            files = await take_snapshot(self.settings)
            if self._profile is None or self._profile[0] != files:
                self._profile = files, await asyncio.to_thread(read_profile, self.settings)
            return self._profile[1]

    def report(self, aliases: Sequence[str]) -> Running | None:
        kind = self.settings.kind
        if self.model is None:
            return Running(self.name, aliases, kind, "loading", waiting=self._users) if self.is_loading else None
        engine, idle_seconds = self.model.engine, self._idle_seconds()
        idle_since = time.time() - (0 if self._users else time.monotonic() - self.last_used)
        return Running(
            self.name,
            aliases,
            kind,
            "restarting" if engine.fault else "ready",
            device=engine.scheduler.limits.device,
            process=None if engine.fault else engine.pid,
            memory_bytes=0 if engine.fault else resident_bytes(engine.pid),
            context_length=self._profile_of(self.model).context_length,
            running=len(engine.scheduler.running),
            waiting=len(engine.scheduler.waiting),
            unloads_at=None if idle_seconds is None else idle_since + idle_seconds,
        )

    async def drain(self) -> None:
        """Unload once the requests that have begun are done. The caller must have stopped sending new ones."""
        try:
            await self._unused.wait()
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self._stop_retrying()
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])
        await self._unload()

    def _profile_of(self, model: Model) -> Profile:
        return profile_of(self.settings, model.dialect, model.engine.scheduler.limits)

    def _start_loading(self) -> asyncio.Task[None]:
        self._stop_retrying()
        if self._loading is None or self._loading.done():
            self._loading = asyncio.create_task(self._load())
        return self._loading

    def _stop_retrying(self) -> None:
        if self._retry:
            self._retry.cancel()

    def _try_again(self) -> None:
        if self._room.has_place_for(self.name):
            self._start_loading()
        else:  # only a request may send another model away
            self.error = None

    async def _load(self) -> None:
        if self._unloading:
            await asyncio.wait([self._unloading])
        await self._room.enter(self)
        started = time.monotonic()
        try:
            self.model = await self._load_one_version()
        except Exception as error:  # whatever one model's files do, the other models go on
            logger.debug("Loading %s failed", self.name, exc_info=True)
            self.error = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
            self._keep_alive, self._is_unwanted = None, False
            self._retry = asyncio.get_running_loop().call_later(next(self._retry_pauses), self._try_again)
            return
        finally:
            if self.model is None:
                self._room.leave(self)
                self._budget.release(self)
        self._budget.settle(self, self.model.engine.scheduler.limits)
        self.error, self.has_loaded, self._retry_pauses = None, True, retry_pauses()
        self._profile = self.files, self._profile_of(self.model)
        logger.info("Loaded %s in %.1f s", self.name, time.monotonic() - started)
        if not self._users:
            self._start_idling()

    async def _load_one_version(self) -> Model:
        """Neither success nor failure counts if the files changed meanwhile: the parts may not belong together."""
        for _ in range(_LOADS_OF_CHANGING_FILES):
            self.files = await take_snapshot(self.settings)
            files = await asyncio.to_thread(Fingerprint.take, self.settings, self.fingerprint)
            memory = self._budget.reserve(self, self.settings)
            try:
                dialect = await asyncio.to_thread(load_dialect, self.settings)
                model: Model = resolve_name(self.settings.kind.service)(self.settings, dialect, self._server)
                await model.start(Origin(files, memory, lambda: self._renew(self)))
            except Exception:
                if not await asyncio.to_thread(files.changed):
                    raise
                continue
            async with AsyncExitStack() as unless_kept:
                unless_kept.push_async_callback(model.aclose)
                if not await asyncio.to_thread(files.changed):
                    unless_kept.pop_all()
                    self.fingerprint = files
                    return model
        raise SetupError("its files kept changing while it was loading")

    async def _unload(self) -> None:
        self._start_unloading()
        if self._unloading:
            await asyncio.wait([self._unloading])

    def _start_unloading(self) -> None:
        self._stop_idling()
        if model := self.model:
            self.model, self._keep_alive, self._is_unwanted = None, None, False
            self._unloading = asyncio.create_task(self._close(model))

    async def _close(self, model: Model) -> None:
        try:
            await model.aclose()
        finally:
            self._room.leave(self)
            self._budget.release(self)
        logger.info("Unloaded %s", self.name)

    def _idle_seconds(self) -> float | None:
        """For how long the model stays when nothing uses it. None is for ever."""
        if self._is_unwanted:
            return 0
        seconds = (self._server.idle_unload_seconds or _FOR_EVER) if self._keep_alive is None else self._keep_alive
        return seconds if seconds < _FOR_EVER else None

    def _start_idling(self) -> None:
        self._stop_idling()
        self.last_used = time.monotonic()
        if (seconds := self._idle_seconds()) is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._start_unloading)
        self._room.notify()

    def _stop_idling(self) -> None:
        if self._timer:
            self._timer.cancel()
