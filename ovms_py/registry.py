"""The models being served, kept in step with the catalog."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal, TypeVar, cast

from ovms_py.errors import InvalidRequest, NotFound, SetupError
from ovms_py.model import Model
from ovms_py.settings import Catalog, ModelSettings, ServerSettings
from ovms_py.slot import Slot

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Status:
    """A model that loads on its first request counts as available."""

    state: Literal["available", "loading", "restarting", "failed"]
    error: str | None = None


class Registry:
    def __init__(self, settings: ServerSettings, read_catalog: Callable[[], Catalog]) -> None:
        self._settings, self._read_catalog = settings, read_catalog
        self._catalog = Catalog(())
        self._slots: dict[str, Slot] = {}
        self._failed_changes: dict[str, str] = {}
        self._draining: set[asyncio.Task[None]] = set()
        self._reloading = asyncio.Lock()
        self._has_started = False
        self.is_closed = False

    def names(self) -> list[str]:
        return list(self._slots)

    def created(self, name: str) -> int:
        return self._slot(name).created

    def loaded(self) -> dict[str, Model]:
        return {name: slot.model for name, slot in self._slots.items() if slot.model}

    @asynccontextmanager
    async def use(self, name: str, kind: type[M]) -> AsyncIterator[M]:
        """The model stays loaded until the block ends."""
        slot = self._slot(name)
        if not issubclass(slot.kind, kind):
            raise InvalidRequest(f"The model {name} is for {slot.kind.purpose}, not {kind.purpose}.", param="model")
        async with slot.use() as model:
            yield cast(M, model)

    def statuses(self) -> Mapping[str, Status]:
        refused = {name: Status("failed", why) for name, why in self._catalog.refused.items()}
        return refused | {name: self._status(name, slot) for name, slot in self._slots.items()}

    @property
    def is_ready(self) -> bool:
        """A worker that is down turns this red. A model that never loaded does so only if no other can answer."""
        states = {status.state for status in self.statuses().values()}
        can_answer = "available" in states or not states
        return self._has_started and can_answer and "restarting" not in states

    async def reload(self, *, retry_failed: bool = True) -> None:
        """Apply the catalog as it is now. An invalid one raises SetupError and changes nothing."""
        async with self._reloading:
            catalog = await asyncio.to_thread(self._read_catalog)
            if catalog != self._catalog or retry_failed:
                await self._apply(catalog)
            self._has_started = True

    async def watch(self) -> None:
        complaint = None
        while True:
            await asyncio.sleep(self._settings.poll_seconds)
            try:
                await self.reload(retry_failed=False)
                complaint = None
            except Exception as error:  # whatever a file holds, the models that run go on
                if str(error) != complaint:
                    complaint, is_bug = str(error), not isinstance(error, SetupError)
                    logger.error("The configuration was not applied: %s", complaint, exc_info=is_bug)

    async def aclose(self) -> None:
        self.is_closed = True
        for task in self._draining:
            task.cancel()
        closing = [slot.aclose() for slot in self._slots.values()]
        await asyncio.gather(*closing, *self._draining, return_exceptions=True)

    async def _apply(self, catalog: Catalog) -> None:
        for name, why in catalog.refused.items() - self._catalog.refused.items():
            logger.error("%s is not served as configured: %s", name, why)
        self._catalog = catalog
        # A model whose graph has just been broken by an edit goes on as it was.
        self._failed_changes = dict(catalog.refused)
        for name in self._slots.keys() - {model.name for model in catalog.models} - catalog.refused.keys():
            self._retire(self._slots.pop(name))
        for model in catalog.models:
            self._slots.setdefault(model.name, Slot(model, self._settings))
        # One after another, so that each sizes its cache from the memory that is really left.
        for model in catalog.models:
            if not self.is_closed:
                await self._update(model)

    async def _update(self, settings: ModelSettings) -> None:
        """A changed model is loaded beside the old one and then takes its place, so that no request fails."""
        old = self._slots[settings.name]
        new = old if old.settings == settings else Slot(settings, self._settings)
        is_wanted_now = not (self._settings.load_on_demand or (new is old and old.has_loaded))
        if is_wanted_now or old.model or old.error:
            await new.load()
        if new.error and self._settings.config_path:
            logger.error("%s did not load: %s", settings.name, new.error)
        if new is old:
            return
        if new.error and old.has_loaded:
            self._failed_changes[settings.name] = new.error
            await new.aclose()
        else:
            self._slots[settings.name] = new
            self._retire(old)

    def _retire(self, slot: Slot) -> None:
        task = asyncio.create_task(slot.drain())
        self._draining.add(task)
        task.add_done_callback(self._draining.discard)

    def _status(self, name: str, slot: Slot) -> Status:
        if slot.model and slot.model.engine.fault:
            return Status("restarting", slot.model.engine.fault)
        if slot.error:
            return Status("failed", slot.error)
        if slot.has_loaded or self._settings.load_on_demand:
            return Status("available", self._failed_changes.get(name))
        return Status("loading")

    def _slot(self, name: str) -> Slot:
        if name in self._slots:
            return self._slots[name]
        if name in self._catalog.refused:
            message = f"The model {name} is not served: {self._catalog.refused[name]}"
        else:
            message = f"The model {name[:200]!r} does not exist. Served here: {', '.join(self._slots) or 'none'}."
        raise NotFound(message, param="model", code="model_not_found")
