"""One memory budget for all the models of a server."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from ovms_py.engine.protocol import Limits
from ovms_py.errors import SetupError
from ovms_py.kinds import SPEECH_TO_TEXT, TEXT_TO_SPEECH, Kind
from ovms_py.memory import GIGABYTE, WORKER_BYTES, Claim, MemoryShare, host_memory
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import ModelSettings, ServerSettings, is_npu

_USEFUL_CONTEXT = 8192  # tokens. A model whose cache would hold fewer does not count as fitting
# Beside the weights. docs/operations.md has the measured peaks.
_WORKING_BYTES = {SPEECH_TO_TEXT: GIGABYTE // 2, TEXT_TO_SPEECH: GIGABYTE}
_CROSS_ATTENTION_BYTES = 4 * 1500 * 4  # keys, values, and as much again for scores, of 1,500 positions in float32


class MemoryBudget:
    """Free memory tells little once a model is loaded, since its KV cache takes memory only as it fills.

    So the budget is what was free when no model was loaded, and each model is counted at its full size.
    """

    def __init__(self, server: ServerSettings) -> None:
        self.listed: Sequence[ModelSettings] = ()  # all that may be loaded
        self._server = server
        self._host_bytes = self._gpu_bytes = 0
        self._needs: dict[str, Claim] = {}  # by name
        self._claims: dict[object, tuple[str, Claim]] = {}  # by worker, with its model's name

    async def estimate(self, model: ModelSettings) -> None:
        """Before a load, find out how much room the model needs, if others are to make room for it."""
        if self._server.repository:
            claim = await asyncio.to_thread(_claim, model)
            cache = await asyncio.to_thread(_useful_cache_bytes, model) if claim.needs_cache else 0
            self._needs[model.name] = replace(claim, fixed=claim.fixed + 2 * cache)  # a cache gets half of what is left

    def in_the_way(self, name: str, loaded: Collection[str]) -> list[str]:
        """Those of the models, loaded or loading, that hold the memory that this one lacks. Empty if it fits."""
        if (need := self._needs.get(name)) is None:
            return []
        sized = {other: claim for other, claim in self._claims.values() if not claim.needs_cache}
        held = {other: claim for other in loaded if (claim := sized.get(other) or self._needs.get(other))}
        if need.on_gpu and self._gpu_bytes:
            rivals = {other: claim.fixed for other, claim in held.items() if claim.on_gpu}
            return list(rivals) if need.fixed > self._gpu_bytes - sum(rivals.values()) else []
        rivals = {other: claim.fixed + WORKER_BYTES for other, claim in held.items() if claim.on_host}
        free = host_memory().free  # other programs may have taken some since the budget was set
        room = min(free, (self._host_bytes if self._claims else free) - sum(rivals.values()))
        return list(rivals) if need.fixed + WORKER_BYTES > room else []

    def reserve(self, worker: object, model: ModelSettings) -> MemoryShare:
        """A copy of the same model that is still loaded does not count, as this one is to replace it."""
        if not self._claims:
            self._host_bytes = host_memory().free
        held = {name: claim for name, claim in self._claims.values() if name != model.name}
        awaited = () if self._server.repository else self.listed  # there, room is made only when it is needed
        unloaded = [_claim(other) for other in awaited if other.name not in (model.name, *held)]
        if self._server.load_on_demand:
            unloaded = [replace(claim, is_certain=False) for claim in sorted(unloaded, key=lambda claim: -claim.fixed)]
        if most_loaded := self._server.max_loaded_models:
            del unloaded[max(0, most_loaded - 1 - len(held)) :]
        self._claims[worker] = model.name, _claim(model)
        return MemoryShare(self._host_bytes, [*held.values(), *unloaded])

    def record_size(self, worker: object, limits: Limits) -> None:
        """The worker has loaded, and knows its device and the size of its cache."""
        name, claim = self._claims[worker]
        fixed = claim.fixed + limits.cache_bytes * claim.needs_cache
        self._claims[worker] = name, Claim(fixed, False, on_host=not limits.gpu_bytes, on_gpu=bool(limits.gpu_bytes))
        self._gpu_bytes = limits.gpu_bytes or self._gpu_bytes

    def release(self, worker: object) -> None:
        self._claims.pop(worker, None)


def _useful_cache_bytes(model: ModelSettings) -> int:
    """At 8 bits, which is the default."""
    with suppress(SetupError, OSError):  # the load names what it cannot read
        token_bytes = sum(heads.count * heads.size for heads in ModelFolder(model.path).graph.heads)
        return token_bytes * min(_USEFUL_CONTEXT, model.max_context or _USEFUL_CONTEXT)
    return 0


def working_bytes(kind: Kind, folder: ModelFolder) -> int:
    """A speech model's activations and tables. Whisper's grow with the depth and the width of its decoder."""
    size = _WORKING_BYTES.get(kind, 0)
    if kind == SPEECH_TO_TEXT:
        with suppress(SetupError, KeyError, TypeError, ValueError):  # the load names what it cannot read
            size += int(folder.config["decoder_layers"]) * int(folder.config["d_model"]) * _CROSS_ATTENTION_BYTES
    return size


def _claim(model: ModelSettings) -> Claim:
    """As far as its settings and files tell."""
    given = model.scheduler.cache_size
    if model.draft and model.draft.scheduler:
        given += model.draft.scheduler.cache_size
    weights = sum(ModelFolder(path).weights_bytes for path in model.paths)
    return Claim(
        weights + working_bytes(model.kind, ModelFolder(model.path)) + int(given * GIGABYTE),
        needs_cache=model.kind.writes_text and not model.scheduler.cache_size,
        on_gpu=not (is_npu(model.device) or (model.device or "").upper() == "CPU"),
    )
