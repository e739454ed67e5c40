"""When a model leaves memory: after an idle time, or as the least recently used when another needs its place."""

import asyncio
import logging
from collections.abc import Callable, Collection
from typing import Protocol

logger = logging.getLogger(__name__)

_FOR_EVER = 2**32  # seconds


class IdleTimer:
    def __init__(self, default_seconds: float, expire: Callable[[], None]) -> None:
        """A default of 0 never expires."""
        self._loop = asyncio.get_running_loop()
        self.last_used = self._loop.time()
        self.keep_alive: float | None = None  # a client's choice, which lasts until the model is unloaded
        self.unload_when_idle = False  # it is to go as soon as it is idle
        self._default_seconds, self._expire = default_seconds or _FOR_EVER, expire
        self._timer: asyncio.TimerHandle | None = None

    @property
    def seconds(self) -> float | None:
        """For how long the model stays when nothing uses it. None is for ever."""
        seconds = 0 if self.unload_when_idle else self._default_seconds if self.keep_alive is None else self.keep_alive
        return seconds if seconds < _FOR_EVER else None

    @property
    def unused_for(self) -> float:
        """In seconds, without those for which the machine slept."""
        return self._loop.time() - self.last_used

    def touch(self) -> None:
        self.last_used = self._loop.time()

    def start(self) -> None:
        self.stop()
        if self.seconds is not None:
            self._timer = self._loop.call_at(self.last_used + self.seconds, self._expire)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def reset(self) -> None:
        self.stop()
        self.keep_alive, self.unload_when_idle = None, False


class Evictable(Protocol):
    name: str
    idle: IdleTimer

    @property
    def is_idle(self) -> bool: ...

    async def unload(self) -> bool: ...


class LoadedModels:
    def __init__(self, limit: int, in_the_way: Callable[[str, Collection[str]], Collection[str]]) -> None:
        """A limit of 0 is none. `in_the_way` names those of the loaded models that hold memory which another needs."""
        self._limit, self._in_the_way = limit, in_the_way
        self._loaded: set[Evictable] = set()
        self._turn = asyncio.Lock()  # models that wait for a place get it in order of arrival
        self._evicting: Evictable | None = None
        self._changed = asyncio.Event()

    def has_place_for(self, model: Evictable) -> bool:
        """Whether it can be added at once, with no other evicted."""
        return model in self._loaded or not (self._turn.locked() or self._rivals(model))

    def is_evicting(self, model: Evictable) -> bool:
        """It must get no new requests, or steady traffic would keep the other model out for ever."""
        return model is self._evicting

    async def add(self, model: Evictable) -> None:
        if not self.has_place_for(model):
            async with self._turn:
                await self._evict_for(model)
        self._loaded.add(model)

    def remove(self, model: Evictable) -> None:
        self._loaded.discard(model)
        self.notify()

    def notify(self) -> None:
        """To be called when a model may have become idle."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    def _rivals(self, wanted: Evictable) -> list[Evictable]:
        """The models of which one must go. Empty if there is a place."""
        if self._limit and len(self._loaded) >= self._limit:
            return list(self._loaded)
        names = self._in_the_way(wanted.name, [model.name for model in self._loaded])
        return [model for model in self._loaded if model.name in names]

    async def _evict_for(self, wanted: Evictable) -> None:
        try:
            while rivals := self._rivals(wanted):
                # Of busy ones, the one that was chosen first stays the choice, or none would ever finish its requests.
                model = min(rivals, key=lambda it: (not it.is_idle, not self.is_evicting(it), it.idle.last_used))
                if not self.is_evicting(model):
                    logger.info("%s makes room for %s", model.name, wanted.name)
                    self._evicting = model
                    self.notify()
                await (model.unload() if model.is_idle else self.changed())
        finally:
            self._evicting = None
            self.notify()
