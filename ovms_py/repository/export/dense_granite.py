"""Granite 4 without Mamba layers or experts, expressed as the dense `granite` architecture that it equals.

optimum exports `granitemoehybrid` with no position_ids input, and paged attention then rotates by wrong positions.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ovms_py.text_files import read_json

_HYBRID_KEYS = ("mamba_", "time_step_", "layer_types", "layers_block_type", "position_embedding_type", "auto_map")
_EXPERT_KEYS = ("num_local_experts", "num_experts_per_tok", "output_router_logits", "router_", "shared_intermediate")


def applies(config: dict[str, Any]) -> bool:
    return (
        config.get("model_type") == "granitemoehybrid"
        and set(config.get("layer_types") or config.get("layers_block_type") or ()) == {"attention"}
        and config.get("num_local_experts") == 0
        and config.get("position_embedding_type") == "rope"  # the dense architecture always rotates
        and not config.get("quantization_config")  # packed weights cannot be cut in two
    )


def rewrite(source: Path, target: Path) -> None:
    """Writes the config and the weights, of which one shard at a time is in memory."""
    config = read_json(source / "config.json")
    dense = {key: value for key, value in config.items() if not key.startswith(_HYBRID_KEYS + _EXPERT_KEYS)}
    dense |= {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    places: dict[str, str] = {}
    for number, shard in enumerate(sorted(source.glob("model*.safetensors")) or source.glob("pytorch_model*.bin")):
        file = f"model-{number}.safetensors"
        weights = {}
        for name, weight in _read(shard).items():
            if name.endswith("shared_mlp.input_linear.weight"):
                layer = name.removesuffix("shared_mlp.input_linear.weight")
                weights[f"{layer}mlp.gate_proj.weight"], weights[f"{layer}mlp.up_proj.weight"] = weight.chunk(2)
                dense["intermediate_size"] = len(weight) // 2
            else:
                weights[name.replace("shared_mlp.output_linear", "mlp.down_proj")] = weight
        save_file(weights, target / file, {"format": "pt"})
        places |= dict.fromkeys(weights, file)
    (target / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (target / "config.json").write_text(json.dumps(dense))


def _read(shard: Path) -> dict[str, torch.Tensor]:
    if shard.suffix == ".safetensors":
        return dict(load_file(shard))
    # A pickle's tied weights share memory, which safetensors refuses to save.
    return {name: weight.clone() for name, weight in torch.load(shard, weights_only=True, mmap=True).items()}
