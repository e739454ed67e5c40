"""One model's life in memory: load, use, unload when idle, drain."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ovms_py.dialect import load_dialect
from ovms_py.errors import SetupError, Unavailable
from ovms_py.generation import LanguageModel
from ovms_py.model import Model
from ovms_py.retrieval import EmbeddingModel, RerankModel
from ovms_py.settings import ModelSettings, ServerSettings, Task

logger = logging.getLogger(__name__)

_KINDS: dict[Task, type[Model]] = {
    "text_generation": LanguageModel,
    "embeddings": EmbeddingModel,
    "rerank": RerankModel,
}
_RETRY_SECONDS = 10  # after a failed load, requests get its error for this long before one tries again


class Slot:
    def __init__(self, settings: ModelSettings, server: ServerSettings) -> None:
        self.settings = settings
        self.kind = _KINDS[settings.task]
        self.created = int(time.time())
        self.model: Model | None = None
        self.error: str | None = None  # why the last load failed
        self.has_loaded = False  # ever
        self._server = server
        self._failed_at = 0.0
        self._users = 0
        self._unused = asyncio.Event()
        self._unused.set()
        self._loading: asyncio.Task[None] | None = None
        self._idling: asyncio.Task[None] | None = None

    async def load(self) -> None:
        """Sets `model` or `error`. Callers share one load, and one that gives up does not cancel it."""
        if self.model is None:
            if self._loading is None or self._loading.done():
                self._loading = asyncio.create_task(self._load())
            await asyncio.wait([self._loading])

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Model]:
        self._users += 1
        self._unused.clear()
        self._stop_idling()
        try:
            if not self.error or time.monotonic() - self._failed_at > _RETRY_SECONDS:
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
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])
        await self._unload()

    async def _load(self) -> None:
        started = time.monotonic()
        try:
            model = self.kind(self.settings, await asyncio.to_thread(load_dialect, self.settings), self._server)
            await model.engine.start()
        except Exception as error:  # whatever one model's files do, the other models go on
            logger.debug("Loading %s failed", self.settings.name, exc_info=True)
            self.error = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
            self._failed_at = time.monotonic()
            return
        self.model, self.error, self.has_loaded = model, None, True
        logger.info("Loaded %s in %.1f s", self.settings.name, time.monotonic() - started)
        self._start_idling()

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
