"""What the registry tells of its models."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

from ovms_py.engine.process import resident_bytes
from ovms_py.engine.scheduler import longest_reply
from ovms_py.kinds import Kind
from ovms_py.model_files.fingerprint import Stamps, stamps_of
from ovms_py.model_files.folder import ModelFolder
from ovms_py.processor import Processor
from ovms_py.serving.model import Model, processor_of
from ovms_py.serving.slot import Slot
from ovms_py.settings import ModelSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    """A model that loads on its next request counts as available."""

    state: Literal["available", "loading", "restarting", "failed"]
    error: str | None = None
    is_loaded: bool = False


def status_of(slot: Slot, catalog_error: str | None, loads_on_demand: bool) -> Status:
    if slot.model and slot.state.is_down:
        return Status("restarting", slot.model.engine.fault)
    if slot.state.has_failed:
        return Status("failed", slot.error)
    if slot.has_loaded or loads_on_demand:
        return Status("available", catalog_error or slot.error, is_loaded=slot.model is not None)
    return Status("loading")


@dataclass(frozen=True)
class Running:
    """A model that is in memory, or on its way there."""

    name: str
    aliases: Sequence[str]
    kind: Kind
    state: Literal["loading", "ready", "restarting"]
    device: str | None = None
    process: int | None = None
    memory_bytes: int = 0  # the worker's resident memory, which leaves out that of a discrete GPU
    context_length: int | None = None
    running: int = 0  # choices in the engine
    waiting: int = 0  # choices in the queue, or requests that wait for the load
    unloads_at: float | None = None  # in seconds since the epoch, if no more requests come


def running_of(slot: Slot, aliases: Sequence[str]) -> Running | None:
    kind = slot.settings.kind
    if slot.model is None:
        return (
            Running(slot.name, aliases, kind, "loading", waiting=slot.in_flight.count)
            if slot.state.is_loading
            else None
        )
    engine, is_down = slot.model.engine, slot.state.is_down
    idle_since = time.time() - (0 if slot.in_flight.count else slot.idle.unused_for)
    return Running(
        slot.name,
        aliases,
        kind,
        "restarting" if is_down else "ready",
        device=engine.scheduler.limits.device,
        process=None if is_down else engine.pid,
        memory_bytes=0 if is_down else resident_bytes(engine.pid),
        context_length=_profile_of_loaded(slot.model).context_length,
        running=len(engine.scheduler.running),
        waiting=len(engine.scheduler.waiting),
        unloads_at=None if slot.idle.seconds is None else idle_since + slot.idle.seconds,
    )


@dataclass(frozen=True)
class Profile:
    """What a model can do, whether or not it is loaded."""

    kind: Kind
    folder: ModelFolder
    context_length: int | None = None
    tools: bool = False
    reasoning: bool = False
    vision: bool = False
    infill: bool = False
    template: str = ""  # the one for tools


class Profiles:
    """A tokenizer is slow to read, so the profile of a model that is not loaded is kept until its files change."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Slot, tuple[ModelSettings, Stamps, Profile]] = WeakKeyDictionary()
        self._reading = asyncio.Lock()

    def remember(self, slot: Slot, model: Model) -> None:
        """Only a loaded model knows the size of its KV cache."""
        self._known[slot] = model.settings, model.version.fingerprint.stamps, _profile_of_loaded(model)

    async def of(self, slot: Slot) -> Profile:
        if slot.model:
            return _profile_of_loaded(slot.model)
        async with self._reading:
            version = slot.settings, await asyncio.to_thread(stamps_of, slot.settings)
            if slot not in self._known or self._known[slot][:2] != version:
                self._known[slot] = *version, await asyncio.to_thread(_read_profile, slot.settings)
            return self._known[slot][2]


def _profile_of_loaded(model: Model) -> Profile:
    limits = model.engine.scheduler.limits
    bounds = limits.max_prompt, limits.max_total, longest_reply(limits, prompt_tokens=0, beams=1)
    return _profile(model.settings, model.version.folder, model.version.processor, *bounds)


def _read_profile(settings: ModelSettings) -> Profile:
    folder = ModelFolder(settings.path)
    try:
        device = settings.device or "CPU"
        bound = settings.longest_prompt(device, batches=settings.asks_for_batching(device))
        return _profile(settings, folder, processor_of(settings, folder), bound if settings.kind.writes_text else None)
    except Exception:  # one model's files must not spoil the list of all, and a load names their fault
        logger.debug("Describing %s failed", settings.name, exc_info=True)
        return Profile(settings.kind, folder)


def _profile(settings: ModelSettings, folder: ModelFolder, processor: Processor | None, *bounds: int | None) -> Profile:
    if processor is None:
        return Profile(settings.kind, folder)
    chats, output = bool(processor.builders), processor.output_format
    return Profile(
        settings.kind,
        folder,
        context_length=min(filter(None, [processor.context_length, *bounds]), default=None),
        tools=chats and output.tool_parser is not None,
        reasoning=chats and output.reasoning_parser is not None,
        vision=processor.takes_images,
        infill=settings.kind.writes_text and processor.infill is not None,
        template=processor.builders["tool_use"].template.source if chats else "",
    )
