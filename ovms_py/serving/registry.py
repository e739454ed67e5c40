"""The models being served, kept in step with the catalog and with their files."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar, cast

from ovms_py.engine.snapshot import Snapshot, take_snapshot
from ovms_py.errors import InvalidRequest, NotFound, SetupError, Unavailable
from ovms_py.serving.aliases import main_names
from ovms_py.serving.budget import MemoryBudget
from ovms_py.serving.model import Model
from ovms_py.serving.reports import Profile, Running, Status
from ovms_py.serving.request_record import current_record
from ovms_py.serving.room import Room
from ovms_py.serving.slot import Slot, retry_pauses
from ovms_py.settings import Catalog, ModelSettings, ServerSettings

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=Model)

_LATEST = ":latest"  # Ollama's apps add it to a name, or leave it off


@dataclass(frozen=True)
class _FailedChange:
    """The model goes on as it was before."""

    error: str
    retry_at: float
    later_pauses: Iterator[float]


class Registry:
    def __init__(self, settings: ServerSettings, read_catalog: Callable[[], Catalog]) -> None:
        self._settings, self._read_catalog = settings, read_catalog
        self._catalog = Catalog(())
        self._slots: dict[str, Slot] = {}
        self._main_names: dict[str, str] = {}  # from each name that is served to that of its slot
        self._room = Room(settings.max_loaded_models)
        self._budget = MemoryBudget(settings)
        self._failed_changes: dict[str, _FailedChange] = {}
        self._seen: dict[str, Snapshot] = {}  # at the last look
        self._broken: dict[str, tuple[ModelSettings, Snapshot]] = {}  # so that polling does not try each at every look
        self._draining: set[asyncio.Task[None]] = set()
        self._reloading = asyncio.Lock()
        self._has_started = False
        self.is_closed = False

    def names(self) -> list[str]:
        return list(self._main_names)

    def created(self, name: str) -> int:
        return self._slot(name).created

    def loaded(self) -> dict[str, Model]:
        return {name: slot.model for name, slot in self._slots.items() if slot.model}

    async def describe(self, name: str) -> Profile:
        """Loads no weights."""
        return await self._slot(name).describe()

    def running(self) -> list[Running]:
        return [report for name, slot in self._slots.items() if (report := slot.report(self.aliases(name)))]

    def aliases(self, name: str) -> list[str]:
        return [alias for alias, main in self._main_names.items() if main == name != alias]

    @asynccontextmanager
    async def use(self, name: str, service: type[M], keep_alive: float | None = None) -> AsyncIterator[M]:
        """The model stays loaded until the block ends. `Model` itself stands for a model of any kind.

        It then stays for `keep_alive` idle seconds, which may be infinite. Never nest two of these blocks: the inner
        one could wait for the outer one's model to make room.
        """
        slot = self._asked_for(name)
        if slot.model is None and await slot.is_outdated():  # new files may bring new settings, such as their pooling
            with suppress(SetupError):
                await self._renew(slot)
        while self._room.is_leaving(slot := self._slot(name)):
            await self._room.changed()
        if self.is_closed:
            raise Unavailable("The server is shutting down.", code="shutting_down")
        if service is not Model and (kind := slot.settings.kind) != service.kind:
            raise InvalidRequest(f"The model {name} is for {kind.purpose}, not {service.kind.purpose}.", param="model")
        async with slot.use(keep_alive) as model:
            yield cast(M, model)

    async def unload(self, name: str) -> bool:
        """Whether the model is out of memory. One in use goes when it is idle. The next request loads it again."""
        return await self._asked_for(name).unload()

    def statuses(self) -> Mapping[str, Status]:
        refused = {name: Status("failed", why) for name, why in self._catalog.refused.items()}
        return refused | {name: self._status(name, self._slot(name)) for name in self._main_names}

    @property
    def is_ready(self) -> bool:
        """A worker that is down turns this red. A model that never loaded does so only if no other can answer."""
        states = {status.state for status in self.statuses().values()}
        can_answer = "available" in states or not states
        return self._has_started and can_answer and "restarting" not in states

    async def reload(self, *, is_asked_for: bool = True) -> None:
        """Apply the catalog and the files as they are now. An invalid catalog raises SetupError and changes nothing.

        Unless it is asked for, a reload passes over files that are still changing and changes that have failed.
        """
        async with self._reloading:
            await self._stop_overwritten()
            catalog = await asyncio.to_thread(self._read_catalog)
            if catalog != self._catalog or is_asked_for:
                await self._apply(catalog)
            # One after another, so that each sizes its cache from the memory that is really left.
            for model in (model for model in catalog.models if self._main_names[model.name] == model.name):
                files = await take_snapshot(model)
                has_settled = self._seen.get(model.name, files) == files
                self._seen[model.name] = files
                if (failed := self._failed_changes.get(model.name)) and failed.retry_at < time.monotonic():
                    self._broken.pop(model.name, None)
                is_due = (has_settled or is_asked_for) and self._broken.get(model.name) != (model, files)
                if is_due and not self.is_closed:
                    error = await self._update(model, files)
                    if error and (self._has_started or self._settings.config_path):  # else the command reports it
                        logger.error("%s did not load: %s", model.name, error)
            self._has_started = True

    async def watch(self) -> None:
        complaint = None
        while True:
            await asyncio.sleep(self._settings.poll_seconds)
            try:
                await self.reload(is_asked_for=False)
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

    async def _stop_overwritten(self) -> None:
        for slot in self._slots.values():
            if (model := slot.model) and slot.fingerprint:
                await model.engine.stop_if_using(await asyncio.to_thread(slot.fingerprint.overwritten))

    async def _apply(self, catalog: Catalog) -> None:
        """Give each listed model a slot, and another chance."""
        for name, why in catalog.refused.items() - self._catalog.refused.items():
            logger.error("%s is not served as configured: %s", name, why)
        names = main_names(catalog.models, {name: slot.settings for name, slot in self._slots.items()})
        added = {
            model.name: self._new_slot(model, await take_snapshot(model))
            for model in catalog.models
            if names[model.name] == model.name and model.name not in self._slots
        }
        # A model whose graph has just been broken by an edit goes on as it was.
        kept = {name: main for name, main in self._main_names.items() if name in catalog.refused}
        self._catalog, self._main_names = catalog, names | kept
        self._slots |= added
        self._budget.listed = [model for model in catalog.models if names[model.name] == model.name]
        self._broken.clear()
        for name in self._slots.keys() - self._main_names.values():
            self._retire(self._slots.pop(name))
            self._seen.pop(name, None)
            self._failed_changes.pop(name, None)

    def _new_slot(self, settings: ModelSettings, files: Snapshot) -> Slot:
        return Slot(settings, files, self._settings, self._room, self._budget, self._renew)

    async def _renew(self, slot: Slot) -> None:
        """Reload one model that cannot go on with its old files, even if nothing polls. Raises SetupError."""
        async with self._reloading:
            settings, name = slot.settings, slot.settings.name
            if self._slots.get(name) is not slot or self.is_closed:
                return
            with suppress(Exception):  # whatever the configuration holds, the model must come back
                catalog = await asyncio.to_thread(self._read_catalog)
                settings = next((model for model in catalog.models if model.name == name), settings)
            files = await take_snapshot(settings)
            is_down = slot.model and slot.model.engine.fault  # its restarts set their own pace
            if is_down or self._broken.get(name) != (settings, files):
                await self._update(settings, files)
            if slot.model and self._slots[name] is slot:
                raise SetupError(self._change_error(name) or "its files keep changing")

    async def _update(self, settings: ModelSettings, files: Snapshot) -> str | None:
        """A changed model is loaded beside the old one and then takes its place, so that no request fails.

        Returns why it did not load.
        """
        name = settings.name
        old = self._slots[name]
        # A slot with nothing in memory reads its files afresh anyway.
        is_same = old.settings == settings and (old.model is None or not await old.is_outdated())
        new = old if is_same else self._new_slot(settings, files)
        new.fingerprint = old.fingerprint
        is_wanted_now = not (self._settings.load_on_demand or (is_same and old.has_loaded))
        if not self._room.has_place_for(name):  # only a request may send another model away
            new.error = None
        elif is_wanted_now or old.model or old.error:
            try:
                await new.load()
            except asyncio.CancelledError:
                if new is not old:
                    self._retire(new)
                raise
        self._broken.pop(name, None)
        failed_before = self._failed_changes.pop(name, None)
        if new.error:
            self._broken[name] = settings, new.files
        if new is old:
            return new.error
        if new.error and old.has_loaded:
            pauses = failed_before.later_pauses if failed_before else retry_pauses()
            self._failed_changes[name] = _FailedChange(new.error, time.monotonic() + next(pauses), pauses)
            await new.aclose()
        else:
            self._slots[name] = new
            self._retire(old)
        return new.error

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
            error = self._catalog.refused.get(name) or self._change_error(slot.name)
            return Status("available", error, is_loaded=slot.model is not None)
        return Status("loading")

    def _change_error(self, name: str) -> str | None:
        return failed.error if (failed := self._failed_changes.get(name)) else None

    def _asked_for(self, name: str) -> Slot:
        record = current_record()
        record.model, record.is_served = name, name in self._main_names
        return self._slot(name)

    def _slot(self, name: str) -> Slot:
        for spelling in (name, name.removesuffix(_LATEST), name + _LATEST):
            if spelling in self._main_names:
                return self._slots[self._main_names[spelling]]
        if name in self._catalog.refused:
            message = f"The model {name} is not served: {self._catalog.refused[name]}"
        else:
            message = f"The model {name[:200]!r} does not exist. Served here: {', '.join(self.names()) or 'none'}."
        raise NotFound(message, param="model", code="model_not_found")
