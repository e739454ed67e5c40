"""Hybrid models with rotary positions. optimum's graphs of them lack a position_ids input, or do not read it.

They count positions from their own cache instead, which gives wrong ones under paged attention.
"""

import inspect
from functools import partial, wraps
from typing import Any

from ovms_py.repository.export.architectures.adapter import Adapter

_EXPORTS = {  # optimum's class for each model type
    "lfm2": "LFM2OpenVINOConfig",
    "lfm2_moe": "LFM2MoeOpenVINOConfig",
    "qwen3_next": "Qwen3NextOpenVINOConfig",
    "qwen3_5_text": "Qwen3_5TextOpenVINOConfig",
    "qwen3_5_moe_text": "Qwen3_5MoeTextOpenVINOConfig",
}
_POSITIONS = "position_ids"


class _TakesPositions:
    """To be mixed into optimum's description of the export."""

    @property
    def inputs(self) -> dict[str, Any]:
        given = super().inputs  # type: ignore[misc]
        first = {name: given[name] for name in ("input_ids", "attention_mask")}
        return {**first, _POSITIONS: given["input_ids"], **given}


class _PassesPositions:
    """To be mixed into optimum's patcher, whose `patched_forward` calls the model's own without them."""

    patched_forward: Any
    model_orig_forward: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        patched, own = self.patched_forward, self.model_orig_forward

        @wraps(patched)
        def forward(position_ids: Any = None, **inputs: Any) -> Any:
            self.model_orig_forward = partial(own, position_ids=position_ids)
            return patched(**inputs)

        if _POSITIONS not in (parameters := inspect.signature(patched).parameters):  # optimum passes only these
            ids, mask, *rest = parameters.values()
            forward.__signature__ = inspect.Signature([ids, mask, mask.replace(name=_POSITIONS), *rest])  # type: ignore[attr-defined]
            self.orig_forward = forward
        self.patched_forward = forward


def _register() -> None:
    from optimum.exporters.openvino import model_configs

    for model_type, name in _EXPORTS.items():
        export = getattr(model_configs, name)
        patcher = type("Patcher", (_PassesPositions, export._MODEL_PATCHER), {})
        register = model_configs.register_in_tasks_manager(model_type, "text-generation", "text-generation-with-past")
        register(type("Export", (_TakesPositions, export), {"_MODEL_PATCHER": patcher}))


ADAPTER = Adapter(lambda config: config.get("model_type") in _EXPORTS, dict, register=_register)
