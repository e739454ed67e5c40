"""The models being served, by name, kept in step with the catalog."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TypeVar, cast

from ovms_py.errors import InvalidRequest, NotFound, SetupError, Unavailable
from ovms_py.serving.budget import MemoryBudget
from ovms_py.serving.lru import LoadedModels
from ovms_py.serving.metrics import current_record
from ovms_py.serving.model import KnownPrompt, Model
from ovms_py.serving.reports import Profile, Profiles, Running, Status, running_of, status_of
from ovms_py.serving.slot import ModelTypes, Shared, Slot
from ovms_py.serving.warming import IdleTime
from ovms_py.settings import Catalog, ModelSettings, ServerSettings

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=Model)

_LATEST = ":latest"  # Ollama's apps add it to a name, or leave it off


class Registry:
    def __init__(
        self,
        settings: ServerSettings,
        read_catalog: Callable[[], Catalog],
        model_types: ModelTypes,
        warm_prompts: Sequence[tuple[str, KnownPrompt]] = (),
    ) -> None:
        """Each of `warm_prompts` comes with the name of its model."""
        self.slots: dict[str, Slot] = {}
        self.is_closed = False
        self._settings = settings
        budget = MemoryBudget(settings)
        self._lru = LoadedModels(settings.max_loaded_models, budget.in_the_way)
        self._shared = Shared(settings, read_catalog, model_types, self._lru, budget, IdleTime())
        self._warm_prompts = warm_prompts
        self._catalog = Catalog(())
        self._main_names: dict[str, str] = {}  # from each name that is served to that of its slot
        self._profiles = Profiles()
        self._draining: set[asyncio.Task[None]] = set()
        self._reloading = asyncio.Lock()
        self._has_started = False

    def names(self) -> list[str]:
        return list(self._main_names)

    def serves(self, name: str) -> bool:
        return self._find(name) is not None

    def created(self, name: str) -> int:
        return self._slot(name).created

    def loaded(self) -> dict[str, Model]:
        return {name: slot.model for name, slot in self.slots.items() if slot.model}

    async def describe(self, name: str) -> Profile:
        """Loads no weights."""
        await self._look_for(name)
        return await self._profiles.of(self._slot(name))

    def settings_of(self, name: str) -> ModelSettings:
        return self._slot(name).settings

    def running(self) -> list[Running]:
        return [report for name, slot in self.slots.items() if (report := running_of(slot, self.aliases(name)))]

    def aliases(self, name: str) -> list[str]:
        return [alias for alias, main in self._main_names.items() if main == name != alias]

    def statuses(self) -> Mapping[str, Status]:
        refused, on_demand = self._catalog.refused, self._settings.load_on_demand
        served = {name: status_of(self._slot(name), refused.get(name), on_demand) for name in self._main_names}
        return {name: Status("failed", why) for name, why in refused.items()} | served

    @property
    def is_ready(self) -> bool:
        """A worker that is down turns this red. A model that never loaded does so only if no other can answer."""
        states = {status.state for status in self.statuses().values()}
        can_answer = "available" in states or not states
        return self._has_started and can_answer and "restarting" not in states

    @asynccontextmanager
    async def use(self, name: str, service: type[M], keep_alive: float | None = None) -> AsyncIterator[M]:
        """The model stays loaded until the block ends. `Model` itself stands for a model of any kind.

        It then stays for `keep_alive` idle seconds, which may be infinite. Never nest two of these blocks: the inner
        one could wait for the outer one's model to make room.
        """
        await self._look_for(name)
        slot = self._asked_for(name)
        while self._lru.is_evicting(slot):
            await self._lru.changed()
            slot = self._slot(name)
        if self.is_closed:
            raise Unavailable("The server is shutting down.", code="shutting_down")
        _check_kind(name, slot.settings, service)
        async with slot.use(keep_alive) as model:
            _check_kind(name, model.settings, service)  # the load may have found another model in its folder
            self._profiles.remember(slot, model)
            yield cast(M, model)

    async def unload(self, name: str) -> bool:
        """Whether the model is out of memory. One in use goes when it is idle. The next request loads it again."""
        return await self._asked_for(name).unload()

    async def reload(self, *, is_forced: bool = True) -> None:
        """Apply the catalog and the files as they are now. An invalid catalog raises SetupError and changes nothing."""
        async with self._reloading:
            for slot in self.slots.values():
                await slot.stop_if_overwritten()
                await slot.release_if_requested()
            catalog = await asyncio.to_thread(self._shared.read_catalog)
            # One after another, since a load takes more memory than the model then keeps.
            for model in self._apply(catalog):
                error = await self.slots[model.name].refresh(model, is_forced=is_forced)
                if error and (self._has_started or not self._settings.has_one_model):  # else the command reports it
                    logger.error("%s did not load: %s", model.name, error)
            self._has_started = True

    async def watch(self) -> None:
        complaint = None
        while True:
            await asyncio.sleep(self._settings.poll_seconds)
            try:
                async with self._reloading:
                    needs_reload = await asyncio.to_thread(self._needs_reload, list(self.slots.values()))
                if needs_reload:
                    await self.reload(is_forced=False)
                complaint = None
            except Exception as error:  # whatever a file holds, the models that run go on
                if str(error) != complaint:
                    complaint, is_bug = str(error), not isinstance(error, SetupError)
                    logger.error("The configuration was not applied: %s", complaint, exc_info=is_bug)

    async def aclose(self) -> None:
        self.is_closed = True
        for task in self._draining:
            task.cancel()
        closing = [slot.aclose() for slot in self.slots.values()]
        await asyncio.gather(*closing, *self._draining, return_exceptions=True)

    def _needs_reload(self, slots: Sequence[Slot]) -> bool:
        """Blocks. An idle server does little else, so this looks at each file once, and in one thread."""
        return any(slot.needs_refresh() for slot in slots) or self._shared.read_catalog() != self._catalog

    def _apply(self, catalog: Catalog) -> list[ModelSettings]:
        """Give each listed model a slot, and retire the others. Returns those that are no alias."""
        if self.is_closed:
            return []
        for name, why in catalog.refused.items() - self._catalog.refused.items():
            logger.error("%s is not served as configured: %s", name, why)
        if catalog != self._catalog:
            # A model whose graph has just been broken by an edit goes on as it was.
            kept = {name: main for name, main in self._main_names.items() if name in catalog.refused}
            served = {name: slot.settings for name, slot in self.slots.items()}
            self._catalog, self._main_names = catalog, _main_names(catalog.models, served) | kept
            for slot in self.slots.values():
                slot.forget_failure()
        models = [model for model in catalog.models if self._main_names[model.name] == model.name]
        self.slots |= {model.name: Slot(model, self._shared) for model in models if model.name not in self.slots}
        self._shared.budget.listed = models
        for name in self.slots.keys() - self._main_names.values():
            task = asyncio.create_task(self.slots.pop(name).drain())
            self._draining.add(task)
            task.add_done_callback(self._draining.discard)
        self._assign_warm_prompts()
        return models

    def _assign_warm_prompts(self) -> None:
        """A list may get a model later. Without one, a name that is not served is a mistake."""
        named: dict[Slot, list[KnownPrompt]] = {slot: [] for slot in self.slots.values()}
        for name, prompt in self._warm_prompts:
            try:
                named[self._slot(name)].append(prompt)
            except NotFound as error:
                if self._has_started:
                    continue
                if self._settings.has_one_model:
                    raise SetupError(f"{prompt.origin}: {error.message}") from None
                logger.warning("%s: %s", prompt.origin, error.message)
        for slot, prompts in named.items():
            slot.warmer.named = prompts

    async def _look_for(self, name: str) -> None:
        """A model that was pulled a moment ago need not wait for the next poll."""
        if self._settings.repository and self._settings.poll_seconds and not self._find(name):
            await self.reload(is_forced=False)

    def _asked_for(self, name: str) -> Slot:
        record = current_record()
        record.model, record.is_served = name, name in self._main_names
        return self._slot(name)

    def _find(self, name: str) -> Slot | None:
        """As in Ollama, letter case does not count, unless it is all that tells two listed models apart."""
        for spelling in (name, name.removesuffix(_LATEST), name + _LATEST):
            if spelling in self._main_names:
                return self.slots[self._main_names[spelling]]
        plain = _plain(name)
        listed = [*self._main_names, *self._catalog.refused]
        found = {self._main_names.get(each) for each in listed if _plain(each) == plain}
        return self.slots[main] if len(found) == 1 and (main := found.pop()) else None

    def _slot(self, name: str) -> Slot:
        if slot := self._find(name):
            return slot
        if name in self._catalog.refused:
            message = f"The model {name} is not served: {self._catalog.refused[name]}"
        else:
            message = f"The model {name[:200]!r} does not exist. Served here: {', '.join(self.names()) or 'none'}."
        raise NotFound(message, param="model", code="model_not_found")


def _plain(name: str) -> str:
    """An app that has pulled hf.co/ORG/NAME asks for it by that name."""
    return name.lower().removesuffix(_LATEST).removeprefix("hf.co/").removeprefix("huggingface.co/")


def _check_kind(name: str, settings: ModelSettings, service: type[Model]) -> None:
    if service is not Model and (kind := settings.kind) != service.kind:
        message = f"The model {name} is for {kind.purpose}, not {service.kind.purpose}. Its route is /v1/{kind.route}."
        raise InvalidRequest(message, param="model")


def _main_names(models: Sequence[ModelSettings], served: Mapping[str, ModelSettings]) -> dict[str, str]:
    """Models that differ only in their names share one worker. For each, this gives the name under which that runs."""

    def are_alike(one: ModelSettings, other: ModelSettings) -> bool:
        return one is other or (one.path == other.path and replace(one, name=other.name) == other)

    # One that runs already keeps its name.
    ranked = sorted(models, key=lambda model: (served.get(model.name) != model, model.name not in served))
    return {model.name: next(other.name for other in ranked if are_alike(model, other)) for model in models}
