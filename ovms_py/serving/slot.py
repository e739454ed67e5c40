"""One model's life in memory: load, use, unload when idle, drain."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pkgutil import resolve_name

from ovms_py.dialect import load_dialect
from ovms_py.engine.snapshot import Origin, Snapshot, take_snapshot
from ovms_py.errors import SetupError, Unavailable
from ovms_py.serving.model import Model
from ovms_py.settings import ModelSettings, ServerSettings

logger = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 10, 600  # seconds; a load can fail for a passing reason, such as a late driver
_LOADS_OF_CHANGING_FILES = 3


class Slot:
    def __init__(
        self,
        settings: ModelSettings,
        files: Snapshot,
        server: ServerSettings,
        renew: Callable[["Slot"], Awaitable[None]],
    ) -> None:
        """`renew` is to replace the slot, when its model needs files that are no longer there."""
        self.settings = settings
        self.files = files  # as they were before the last load
        self.created = int(time.time())
        self.model: Model | None = None
        self.error: str | None = None  # why the last load failed
        self.has_loaded = False  # ever
        self._server, self._renew = server, renew
        self._retry_seconds = _FIRST_RETRY
        self._users = 0
        self._unused = asyncio.Event()
        self._unused.set()
        self._loading: asyncio.Task[None] | None = None
        self._idling: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None

    async def load(self) -> None:
        """Sets `model` or `error`. Callers share one load, and one that gives up does not cancel it."""
        if self.model is None:
            await asyncio.wait([self._start_loading()])

    async def is_outdated(self) -> bool:
        return await take_snapshot(self.settings) != self.files

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Model]:
        self._users += 1
        self._unused.clear()
        self._stop_idling()
        try:
            if not self.error:
                await self.load()
            if self.model is None:
                raise Unavailable(f"The model {self.settings.name} did not load: {self.error}", code="model_not_loaded")
            yield self.model
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()
                self._start_idling()

    async def drain(self) -> None:
        """Unload once the requests that have begun are done. The caller must have stopped sending new ones."""
        try:
            await self._unused.wait()
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self._stop_idling()
        self._stop_retrying()
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])
        await self._unload()

    def _start_loading(self) -> asyncio.Task[None]:
        self._stop_retrying()
        if self._loading is None or self._loading.done():
            self._loading = asyncio.create_task(self._load())
        return self._loading

    def _stop_retrying(self) -> None:
        if self._retry:
            self._retry.cancel()

    async def _load(self) -> None:
        started = time.monotonic()
        try:
            model = await self._load_one_version()
        except Exception as error:  # whatever one model's files do, the other models go on
            logger.debug("Loading %s failed", self.settings.name, exc_info=True)
            self.error = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
            self._retry = asyncio.get_running_loop().call_later(self._retry_seconds, self._start_loading)
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY)
            return
        self.model, self.error, self.has_loaded = model, None, True
        self._retry_seconds = _FIRST_RETRY
        logger.info("Loaded %s in %.1f s", self.settings.name, time.monotonic() - started)
        self._start_idling()

    async def _load_one_version(self) -> Model:
        """Neither success nor failure counts if the files changed meanwhile: the parts may not belong together."""
        for _ in range(_LOADS_OF_CHANGING_FILES):
            self.files = await take_snapshot(self.settings)
            try:
                dialect = await asyncio.to_thread(load_dialect, self.settings)
                model: Model = resolve_name(self.settings.kind.service)(self.settings, dialect, self._server)
                await model.start(Origin(self.settings, self.files, lambda: self._renew(self)))
            except Exception:
                if not await self.is_outdated():
                    raise
                continue
            async with AsyncExitStack() as unless_kept:
                unless_kept.push_async_callback(model.aclose)
                if not await self.is_outdated():
                    unless_kept.pop_all()
                    return model
        raise SetupError("its files kept changing while it was loading")

    async def _unload(self) -> None:
        if model := self.model:
            self.model = None
            await asyncio.shield(model.aclose())
            logger.info("Unloaded %s", self.settings.name)

    def _start_idling(self) -> None:
        if self._server.idle_unload_seconds and not self._users:
            self._stop_idling()
            self._idling = asyncio.create_task(self._unload_when_idle())

    def _stop_idling(self) -> None:
        if self._idling:
            self._idling.cancel()

    async def _unload_when_idle(self) -> None:
        await asyncio.sleep(self._server.idle_unload_seconds)
        await self._unload()
