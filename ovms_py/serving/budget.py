"""One memory budget for all the models of a server."""

from collections.abc import Sequence
from dataclasses import replace

from ovms_py.engine.protocol import Limits
from ovms_py.memory import GIGABYTE, Claim, MemoryShare, host_memory
from ovms_py.model_files.layout import weights_size
from ovms_py.settings import ModelSettings, ServerSettings, is_npu


class MemoryBudget:
    """Free memory tells little once a model is loaded, since its KV cache takes memory only as it fills.

    So the budget is what was free when no model was loaded, and each model is counted at its full size.
    """

    def __init__(self, server: ServerSettings) -> None:
        self.listed: Sequence[ModelSettings] = ()  # all that may be loaded
        self._server = server
        self._host_bytes = 0
        self._claims: dict[object, tuple[str, Claim]] = {}  # by worker, with its model's name

    def reserve(self, worker: object, model: ModelSettings) -> MemoryShare:
        """A copy of the same model that is still loaded does not count, as this one is to replace it."""
        if not self._claims:
            self._host_bytes = host_memory().free
        held = {name: claim for name, claim in self._claims.values() if name != model.name}
        unloaded = [_claim(other) for other in self.listed if other.name not in (model.name, *held)]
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
        self._claims[worker] = name, Claim(fixed, False, not limits.on_discrete_gpu, limits.on_discrete_gpu)

    def release(self, worker: object) -> None:
        self._claims.pop(worker, None)


def _claim(model: ModelSettings) -> Claim:
    """As far as its settings and files tell."""
    given = model.scheduler.cache_size
    if model.draft and model.draft.scheduler:
        given += model.draft.scheduler.cache_size
    return Claim(
        sum(map(weights_size, model.paths)) + int(given * GIGABYTE),
        needs_cache=model.kind.writes_text and not model.scheduler.cache_size,
        on_gpu=not (is_npu(model.device) or (model.device or "").upper() == "CPU"),
    )
