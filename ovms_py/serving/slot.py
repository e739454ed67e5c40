"""The place of one served model. It runs the state machine of `states.py`, and holds the model while it is loaded."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from ovms_py.errors import SetupError, Unavailable
from ovms_py.kinds import Kind
from ovms_py.model_files.fingerprint import Fingerprint, Stamps, stamps_of
from ovms_py.model_files.handover import is_release_requested
from ovms_py.serving.budget import MemoryBudget
from ovms_py.serving.lru import IdleTimer, LoadedModels
from ovms_py.serving.model import FilesChanged, InFlight, Model, ModelVersion
from ovms_py.serving.states import TRANSITIONS, Backoff, Event, State
from ovms_py.serving.warming import IdleTime, Warmer
from ovms_py.settings import Catalog, ModelSettings, ServerSettings

logger = logging.getLogger(__name__)

_LOADS_OF_CHANGING_FILES = 3
_RELEASE_POLL_SECONDS = 0.2

ModelTypes = Mapping[Kind, Callable[[ModelVersion, ServerSettings], Model]]


@dataclass(frozen=True)
class Shared:
    """What all the slots of a server have in common."""

    server: ServerSettings
    read_catalog: Callable[[], Catalog]
    model_types: ModelTypes
    loaded: LoadedModels
    budget: MemoryBudget
    idle_time: IdleTime


class Slot:
    def __init__(self, settings: ModelSettings, shared: Shared) -> None:
        self.name, self.created = settings.name, int(time.time())
        self.settings = settings  # those that it is served with. The catalog's take their place once they have loaded
        self.state = State.UNLOADED
        self.model: Model | None = None
        self.error: str | None = None  # why the last load failed
        self.restarts = 0
        self.in_flight = InFlight()
        self.idle = IdleTimer(shared.server.idle_unload_seconds, self._unload)
        self.warmer = Warmer(shared.idle_time)
        self._shared = shared
        self._fingerprint: Fingerprint | None = None  # of the last version that loaded
        self._seen: tuple[ModelSettings, Stamps] | None = None  # at the last refresh
        self._in_step_with: Stamps | None = None  # if the last refresh found nothing to do, and no event came since
        self._failed: tuple[ModelSettings, Stamps] | None = None  # not tried again until the back-off ends
        self._backoff = Backoff()
        self._retry: asyncio.TimerHandle | None = None
        self._loading: asyncio.Task[None] | None = None
        self._closing: dict[asyncio.Task[None], Model] = {}  # models that were replaced or unloaded

    @property
    def has_loaded(self) -> bool:
        """Ever."""
        return self._fingerprint is not None

    @property
    def is_idle(self) -> bool:
        """Whether it could be unloaded now. One that is closed gives up its place by itself."""
        return not (self.in_flight.count or self.state.is_loading or self.state is State.CLOSED)

    # What the registry asks for

    @asynccontextmanager
    async def use(self, keep_alive: float | None = None) -> AsyncIterator[Model]:
        self.idle.stop()
        if keep_alive is not None:
            self.idle.keep_alive = keep_alive
        try:
            with self.in_flight.one_more(), self._shared.idle_time.interrupted():
                if self.model is None:
                    await self._load_for_request()
                if (model := self.model) is None:
                    cause = self.error or "the server is shutting it down"
                    raise Unavailable(f"The model {self.name} did not load: {cause}", code="model_not_loaded")
                with model.in_flight.one_more():
                    try:
                        yield model
                    except FilesChanged:
                        raise await self._reload_changed_files(model) from None
        finally:
            self.idle.touch()
            self._start_idling()

    def needs_refresh(self) -> bool:
        """Blocks. It takes the catalog to be as it was."""
        return self._in_step_with != stamps_of(self.settings) or is_release_requested(self.settings)

    async def refresh(self, settings: ModelSettings, *, is_forced: bool) -> str | None:
        """Bring the model in step with the catalog's `settings` and with its files. Returns why it did not load.

        Unless it is forced, this passes over files that are still changing, and what has just failed.
        """
        stamps = await asyncio.to_thread(stamps_of, settings)
        has_settled = self._seen is None or self._seen[1] == stamps
        self._seen, self._in_step_with = (settings, stamps), None
        if is_forced:
            await self._wait_for_load_unless_queued()
        if self.state.is_loading or not (is_forced or (has_settled and self._failed != (settings, stamps))):
            return None
        if self.model is None and (self._shared.server.load_on_demand or not self.has_loaded):
            self.settings = settings  # untested: it has never loaded, or only a request loads it
        if not await self._is_out_of_step(settings):
            if self.state in (State.READY, State.UNLOADED):  # a change that failed may have been undone
                self.error, self._in_step_with = None, stamps if has_settled else None
            return None
        self._load_without_evicting(settings)
        await self._wait_for_load_unless_queued()
        return self.error

    def forget_failure(self) -> None:
        """The next refresh tries again, since a change elsewhere may have freed the memory that was lacking."""
        self._failed = None

    async def stop_if_overwritten(self) -> None:
        if model := self.model:
            await model.engine.stop_if_using(await asyncio.to_thread(model.version.fingerprint.overwritten))

    async def release_if_requested(self) -> None:
        """For a pull that cannot replace open files. Requests that have begun finish, and later ones wait."""
        if await asyncio.to_thread(is_release_requested, self.settings) and self.state is State.READY:
            logger.info("Releasing %s, so that its files can be replaced or deleted", self.name)
            self._unload()
            self._load(self.settings)

    async def unload(self) -> bool:
        """Whether the model is out of memory. One that is in use goes as soon as it is idle."""
        if not self.is_idle:
            self.idle.unload_when_idle = True
            return False
        if self.model:
            self._unload()
        await self._wait_for_closing()
        return True

    async def drain(self) -> None:
        """Close once the requests that have begun are done. The caller must have stopped sending new ones."""
        try:
            await self.in_flight.wait_until_none()
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self.state = State.CLOSED
        self._stop_timers()
        if self._loading:
            self._loading.cancel()
        await self._wait_for_load()
        self._replace_model(None)
        for model in self._closing.values():
            model.in_flight.stop_waiting()
        await self._wait_for_closing()
        self.warmer.forget()

    # The events

    def _on(self, event: Event) -> None:
        self.state, self._in_step_with = TRANSITIONS[self.state][event], None

    def _load(self, settings: ModelSettings, *, may_keep_version: bool = False) -> None:
        """Start a load, unless one is under way."""
        if Event.LOAD in TRANSITIONS[self.state]:
            self._on(Event.LOAD)
            self._stop_timers()
            self._loading = asyncio.create_task(self._run_load(settings, may_keep_version))

    def _loaded(self, model: Model, seconds: float) -> None:
        if self.state.is_down:
            logger.info("%s is back", self.name)
        else:
            logger.info("Loaded %s in %.1f s", self.name, seconds)
            self.idle.touch()
            self._backoff.failures = self.restarts = 0
        self._on(Event.LOADED)
        self.settings, self._fingerprint = model.settings, model.version.fingerprint
        self.error = self._failed = None
        self._replace_model(model)
        model.engine.crashed.add_done_callback(lambda _: self._crashed(model))

    def _load_failed(self, settings: ModelSettings, error: Exception) -> None:
        logger.debug("Loading %s failed", self.name, exc_info=error)
        self.error = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
        self._on(Event.LOAD_FAILED if settings == self.settings else Event.CHANGE_FAILED)
        if self.model is None:
            self.idle.reset()
            self._shared.loaded.remove(self)
        elif self.state.is_down:
            self.model.engine.fault = self.error
        self._back_off()

    def _crashed(self, model: Model) -> None:
        if model is self.model and Event.CRASH in TRANSITIONS[self.state]:
            self._on(Event.CRASH)
            self.warmer.follow(None)
            if time.monotonic() - model.started > Backoff.HEALTHY_SECONDS:
                self._backoff.failures = 0
            if not self.state.is_loading:
                self._back_off()

    def _unload(self) -> None:
        self._on(Event.UNLOAD)
        self._stop_timers()
        self.idle.reset()
        self.error = self._failed = None
        self._replace_model(None)

    def _back_off(self) -> None:
        pause = self._backoff.next_pause(self.state)
        if self.model and self.state.is_down:
            fault = str(self.model.engine.fault).removesuffix(".")
            logger.error("%s is down: %s. Restarting it in %g s", self.name, fault, pause)
        if self._retry:
            self._retry.cancel()
        self._retry = asyncio.get_running_loop().call_later(pause, self._backoff_ended)

    def _backoff_ended(self) -> None:
        if self.state is State.DOWN:
            self.restarts += 1
            self._load(self.settings, may_keep_version=True)
        elif self.state is State.FAILED:
            self._load_without_evicting(self.settings)
        else:  # the model goes on as it was, and the next refresh tries the change again
            self._failed = None

    # When to load

    async def _is_out_of_step(self, settings: ModelSettings) -> bool:
        if self.state is State.FAILED or settings != self.settings:
            return True
        if self.model:
            return bool(await asyncio.to_thread(self.model.version.fingerprint.changed))
        return not (self.has_loaded or self._shared.server.load_on_demand)  # else its next load reads the files anyway

    def _load_without_evicting(self, settings: ModelSettings) -> None:
        """Only a request may evict another model."""
        if self._shared.loaded.has_place_for(self):
            self._load(settings)
        elif self.state is State.FAILED:
            self._unload()

    async def _load_for_request(self) -> None:
        if self.state is not State.FAILED or await self._may_load_now():
            if self.model is None:
                self._load(self.settings)
            await self._wait_for_load()

    async def _reload_changed_files(self, outdated: Model) -> Unavailable:
        """What to tell a request that has found the files of its model changed."""
        if self.model is outdated and (self.state.is_loading or await self._may_load_now()):
            self._load(self.settings)
            await self._wait_for_load()
        if self.model is outdated:
            return Unavailable(f"The model has changed, and does not load: {self.error}", code="model_unavailable")
        return Unavailable("The model has changed, and has been reloaded. Try again.", code="model_unavailable")

    async def _may_load_now(self) -> bool:
        return self._failed != (self.settings, await asyncio.to_thread(stamps_of, self.settings))

    # The one way to load

    async def _run_load(self, settings: ModelSettings, may_keep_version: bool) -> None:
        if self.model is None:
            await self._wait_for_closing()
        await self._shared.budget.estimate(settings)
        await self._shared.loaded.add(self)
        while self.model is None and await asyncio.to_thread(is_release_requested, settings):
            await asyncio.sleep(_RELEASE_POLL_SECONDS)
        started = time.monotonic()
        try:
            with self._shared.idle_time.interrupted():
                model = await self._start_model(settings, may_keep_version)
        except Exception as error:  # whatever one model's files do, the other models go on
            self._load_failed(settings, error)
        else:
            self._loaded(model, time.monotonic() - started)
        self._start_idling()

    async def _start_model(self, settings: ModelSettings, may_keep_version: bool) -> Model:
        """Neither success nor failure counts if the files changed meanwhile: the parts may not belong together."""
        for _ in range(_LOADS_OF_CHANGING_FILES):
            kept = await self._version_if_intact() if may_keep_version else None
            fingerprint = kept.fingerprint if kept else await self._read_files(settings)
            changed = partial(asyncio.to_thread, partial(fingerprint.changed, templates=not kept))
            try:
                model = await self._start_worker(kept or await asyncio.to_thread(ModelVersion.read, fingerprint))
            except Exception:
                if not await changed():
                    raise
                continue
            try:
                if not await changed():
                    return model
            except BaseException:
                await self._close(model)
                raise
            await self._close(model)
        raise SetupError("its files kept changing while it was loading")

    async def _version_if_intact(self) -> ModelVersion | None:
        """After a crash, a template that has been edited since must not keep the model from coming back."""
        if not (model := self.model):
            return None
        changed = await asyncio.to_thread(model.version.fingerprint.changed, templates=False)
        return None if changed else model.version

    async def _read_files(self, settings: ModelSettings) -> Fingerprint:
        stamps = await asyncio.to_thread(stamps_of, settings)
        self._failed = settings, stamps  # until it has loaded
        # New files may bring their own graph.pbtxt, even if nothing polls.
        if (settings, stamps) != self._seen and stamps != (self._fingerprint and self._fingerprint.stamps):
            with suppress(Exception):  # whatever the configuration holds, the model must come back
                catalog = await asyncio.to_thread(self._shared.read_catalog)
                settings = next((model for model in catalog.models if model.name == self.name), settings)
        return await asyncio.to_thread(Fingerprint.take, settings, self._fingerprint)

    async def _start_worker(self, version: ModelVersion) -> Model:
        budget = self._shared.budget
        model = self._shared.model_types[version.settings.kind](version, self._shared.server)
        try:
            await model.start(budget.reserve(model, version.settings))
        except BaseException:
            budget.release(model)
            raise
        budget.record_size(model, model.engine.scheduler.limits)
        return model

    # Leaving memory

    def _replace_model(self, model: Model | None) -> None:
        old, self.model = self.model, model
        self.warmer.follow(model)
        if old:
            task = asyncio.create_task(self._retire(old))
            self._closing[task] = old
            task.add_done_callback(self._closing.pop)
        elif model is None:
            self._shared.loaded.remove(self)

    async def _retire(self, model: Model) -> None:
        try:
            await model.in_flight.wait_until_none()
            await self._close(model)
        finally:
            if self.model is None:
                self._shared.loaded.remove(self)
                logger.info("Unloaded %s", self.name)

    async def _close(self, model: Model) -> None:
        try:
            await asyncio.shield(model.aclose())
        finally:
            self._shared.budget.release(model)

    def _start_idling(self) -> None:
        if self.is_idle:
            if self.model and self.state is not State.CLOSED:
                self.idle.start()
            self._shared.loaded.notify()

    def _stop_timers(self) -> None:
        self.idle.stop()
        if self._retry:
            self._retry.cancel()

    async def _wait_for_load(self) -> None:
        """A caller that gives up does not cancel it."""
        if self._loading:
            await asyncio.wait([self._loading])

    async def _wait_for_load_unless_queued(self) -> None:
        """One that waits for a place takes as long as another model's requests do."""
        if self._shared.loaded.has_place_for(self):
            await self._wait_for_load()

    async def _wait_for_closing(self) -> None:
        if self._closing:
            await asyncio.wait(list(self._closing))
