"""Qwen3.5 without its image encoder. optimum's graph of it has a position_ids input, and does not read it.

The graph counts positions from its own cache instead, which gives wrong ones under paged attention.
"""

from functools import partial, wraps
from typing import Any

from ovms_py.repository.export.architectures.adapter import Adapter

_DENSE, _WITH_EXPERTS = "qwen3_5_text", "qwen3_5_moe_text"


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

        self.patched_forward = forward


def _register() -> None:
    from optimum.exporters.openvino import model_configs

    exports = {
        _DENSE: model_configs.Qwen3_5TextOpenVINOConfig,
        _WITH_EXPERTS: model_configs.Qwen3_5MoeTextOpenVINOConfig,
    }
    for model_type, export in exports.items():
        patcher = type("Patcher", (_PassesPositions, export._MODEL_PATCHER), {})
        register = model_configs.register_in_tasks_manager(model_type, "text-generation", "text-generation-with-past")
        register(type("Export", (export,), {"_MODEL_PATCHER": patcher}))


ADAPTER = Adapter(lambda config: config.get("model_type") in (_DENSE, _WITH_EXPERTS), dict, register=_register)
