"""A model as a newer transformers saved it, made readable for the release that a stage runs.

A fine-tune is not laid out as its base was published. An older release fails on some of the differences, and passes
over others in silence: transformers 4 takes its default for a RoPE base that is written in the new way.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from ovms_py.model_files.text import read_json
from ovms_py.repository.export.architectures.adapter import Config, Weights
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.source import checkpoint

_TOKENIZER_CONFIG = "tokenizer_config.json"
_MAMBA_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
# Saving undoes the renaming that loading did, and some releases undo too much. Later ones cannot read the result.
_MISNAMED = {
    r"^backbone\.embedding\.": "backbone.embeddings.",  # Nemotron
    r"^model\.(language_model\.)+visual\.": "model.visual.",  # Qwen3.5
    r"^model\.(language_model\.){2,}": "model.language_model.",
}
_JOINED_EXPERTS = re.compile(r"(.*\.mlp\.experts)\.(gate_up_proj|down_proj)")


def with_readable_source(conversion: Conversion) -> Conversion:
    major = int(transformers.__version__.partition(".")[0])

    def made_readable(folder: Path) -> Path:
        name = "merged" if folder == conversion.merged else "source"
        return readable(folder, conversion.scratch / f"{name}-for-{major}", major)

    base = conversion.base and made_readable(conversion.base)
    return replace(conversion, source=made_readable(conversion.source), base=base)


def readable(folder: Path, copy: Path, major: int) -> Path:
    """The folder itself if it needs no change. The weights are copied only if their names must change."""
    if copy.exists():
        return copy
    config, settings = read_json(folder / "config.json"), read_json(folder / _TOKENIZER_CONFIG)
    weights = checkpoint.read(folder) if any(folder.glob("model*.safetensors")) else {}  # transformers 5 saves no other
    new_config, new_settings = _with_mamba_layers(config), settings
    new_weights = {_published_name(name): read for name, read in weights.items()}
    if major < 5:
        new_config, new_settings = _config_for_4(new_config), _tokenizer_config_for_4(settings)
        new_weights = _with_separate_experts(new_weights)
    has_new_names = new_weights.keys() != weights.keys()
    if new_config == config and new_settings == settings and not has_new_names:
        return folder
    checkpoint.write(folder, copy, new_config, new_weights if has_new_names else None)
    if new_settings != settings:
        (copy / _TOKENIZER_CONFIG).write_text(json.dumps(new_settings, indent=2), encoding="utf-8")
    return copy


def _published_name(name: str) -> str:
    for pattern, published in _MISNAMED.items():
        name = re.sub(pattern, published, name)
    return name


def _with_mamba_layers(config: Config) -> Config:
    """By the names that every release reads. Others would take a Mamba layer for attention."""
    if not any(key.startswith("mamba_") for key in config):
        return config
    keys = [key for key in ("layer_types", "layers_block_type") if isinstance(config.get(key), list)]
    return config | {key: [_MAMBA_LAYERS.get(layer, layer) for layer in config[key]] for key in keys}


def _config_for_4(value: Any) -> Any:
    """Also the configs that it nests."""
    if isinstance(value, list):
        return list(map(_config_for_4, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # an infinity
        return float(value["__float__"])
    config = {key: _config_for_4(each) for key, each in value.items()}
    if "dtype" in config and "model_type" in config:
        config.setdefault("torch_dtype", config["dtype"])
    if "rope_theta" in (config.get("rope_parameters") or {}):
        scaling = config.pop("rope_parameters")
        config |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
        kind = scaling.pop("rope_type", None) or scaling.get("type", "default")
        is_plain = kind == "default" and not scaling.keys() - {"type"}
        config["rope_scaling"] = None if is_plain else scaling | {"rope_type": kind, "type": kind}
    return config


def _tokenizer_config_for_4(settings: Config) -> Config:
    old = dict(settings)
    if isinstance(old.get("extra_special_tokens"), list):
        old["additional_special_tokens"] = old.pop("extra_special_tokens")
    if named := old.pop("model_specific_special_tokens", None):
        old["extra_special_tokens"] = named
    if old.get("tokenizer_class") == "TokenizersBackend":
        old["tokenizer_class"] = "PreTrainedTokenizerFast"
    return old


def _with_separate_experts(weights: Weights) -> Weights:
    """transformers 5 holds all of a layer's experts in two tensors, and a trainer's checkpoint may too."""
    separate: Weights = {}
    for name, read in weights.items():
        if not (joined := _JOINED_EXPERTS.fullmatch(name)):
            separate[name] = read
            continue
        parts = ("gate_proj", "up_proj") if joined[2] == "gate_up_proj" else ("down_proj",)
        for expert in range(len(read())):
            for index, part in enumerate(parts):
                separate[f"{joined[1]}.{expert}.{part}.weight"] = partial(_slice, read, expert, index, len(parts))
    return separate


def _slice(read: Callable[[], Any], expert: int, index: int, parts: int) -> Any:
    return read()[expert].chunk(parts)[index]
