"""Granite 4 without Mamba layers or experts, expressed as the dense `granite` architecture that it equals.

optimum exports `granitemoehybrid` with no position_ids input, and paged attention then rotates by wrong positions.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ovms_py.repository.export.architectures.adapter import Adapter, Config, Weights

_HYBRID_KEYS = ("mamba_", "time_step_", "layer_types", "layers_block_type", "position_embedding_type", "auto_map")
_EXPERT_KEYS = ("num_local_experts", "num_experts_per_tok", "output_router_logits", "router_", "shared_intermediate")
_DEFAULT_WIDTH = 1024
_ONLY_ATTENTION = ({"attention"}, {"full_attention"})  # as published, and as newer releases of transformers save it


def applies(config: Config) -> bool:
    return (
        config.get("model_type") == "granitemoehybrid"
        and set(config.get("layer_types") or config.get("layers_block_type") or ()) in _ONLY_ATTENTION
        and config.get("num_local_experts") == 0
        and config.get("position_embedding_type") == "rope"  # the dense architecture always rotates
        and not config.get("quantization_config")  # packed weights cannot be cut in two
    )


def _config(config: Config) -> Config:
    dense = {key: value for key, value in config.items() if not key.startswith(_HYBRID_KEYS + _EXPERT_KEYS)}
    width = config.get("shared_intermediate_size", _DEFAULT_WIDTH)
    return dense | {"model_type": "granite", "architectures": ["GraniteForCausalLM"], "intermediate_size": width}


def _weights(config: Config, weights: Weights) -> Weights:
    dense: Weights = {}
    for name, read in weights.items():
        if name.endswith("shared_mlp.input_linear.weight"):
            for index, part in enumerate(("mlp.gate_proj", "mlp.up_proj")):
                dense[name.replace("shared_mlp.input_linear", part)] = partial(_half, read, index)
        else:
            dense[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = read
    return dense


def _half(read: Callable[[], Any], index: int) -> Any:
    return read().chunk(2)[index]


ADAPTER = Adapter(applies, _config, _weights)
