"""What the registry tells of its models."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ovms_py.dialect import Dialect, load_dialect
from ovms_py.engine.protocol import NPU_PROMPT, Limits
from ovms_py.engine.scheduler import reply_room
from ovms_py.kinds import Kind
from ovms_py.settings import ModelSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    """A model that loads on its next request counts as available."""

    state: Literal["available", "loading", "restarting", "failed"]
    error: str | None = None
    is_loaded: bool = False


@dataclass(frozen=True)
class Profile:
    """What a model can do, whether or not it is loaded."""

    kind: Kind
    path: Path
    context_length: int | None = None
    tools: bool = False
    reasoning: bool = False
    vision: bool = False
    template: str = ""  # the one for tools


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


def profile_of(settings: ModelSettings, dialect: Dialect, limits: Limits | None) -> Profile:
    if limits:
        bounds = [limits.max_prompt, limits.max_total, reply_room(limits, prompt_tokens=0, beams=1)]
    else:  # the size of the cache is not known before a load
        bounds = [_longest_prompt(settings)]
    chats, output = bool(dialect.builders), dialect.output_format
    return Profile(
        settings.kind,
        settings.path,
        context_length=min(filter(None, [dialect.context_length, *bounds]), default=None),
        tools=chats and output.tool_parser is not None,
        reasoning=chats and output.reasoning_parser is not None,
        vision=dialect.takes_images,
        template=dialect.builders["tool_use"].template.source if chats else "",
    )


def read_profile(settings: ModelSettings) -> Profile:
    """Blocks, and loads no weights."""
    try:
        return profile_of(settings, load_dialect(settings), None)
    except Exception:  # one model's files must not spoil the list of all, and a load names their fault
        logger.debug("Describing %s failed", settings.name, exc_info=True)
        return Profile(settings.kind, settings.path)


def _longest_prompt(settings: ModelSettings) -> int | None:
    if not settings.kind.writes_text:
        return None
    if settings.device == "NPU":
        for_npu = settings.plugin_config.get("DEVICE_PROPERTIES", {}).get("NPU", {})
        return int({**settings.plugin_config, **for_npu}.get("MAX_PROMPT_LEN", NPU_PROMPT))
    if settings.pipeline_type == "LM":
        return int(settings.plugin_config.get("MAX_PROMPT_LEN", 0))
    return None if settings.scheduler.dynamic_split_fuse else settings.scheduler.max_num_batched_tokens
