"""Weights that are published in 8-bit floats with their scales, widened again. optimum cannot trace them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.repository.export.architectures.adapter import Adapter, Config, Weights

_SCALE = "_scale_inv"  # after a weight's name. In spite of that name, the weight is multiplied by it
_ACTIVATION_SCALE = "activation_scale"


def applies(config: Config) -> bool:
    return (config.get("quantization_config") or {}).get("quant_method") == "fp8"


def _config(config: Config) -> Config:
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    return plain | {"text_config": _config(text)} if (text := config.get("text_config")) else plain


def widen(config: Config, weights: Weights) -> Weights:
    if not any(name.endswith(_SCALE) for name in weights):
        raise SetupError(
            f"Its FP8 weights have no scales named weight{_SCALE}, as transformers stores them. "
            "Choose the model's 16-bit release."
        )
    block = config["quantization_config"].get("weight_block_size", (128, 128))
    dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    return {
        name: partial(_widened, read, weights[name + _SCALE], block, dtype) if name + _SCALE in weights else read
        for name, read in weights.items()
        if not name.endswith((_SCALE, _ACTIVATION_SCALE))
    }


def _widened(read: Callable[[], Any], read_scale: Callable[[], Any], block: tuple[int, int] | None, dtype: str) -> Any:
    """There is a scale for each block of a matrix, or else one for the whole. The last blocks may be cut short."""
    import torch

    weight, scale = read().float(), read_scale().float()
    *stack, rows, columns = weight.shape
    if block:
        scale = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    else:
        scale = scale.reshape(*stack, 1, 1)
    return (weight * scale).to(getattr(torch, dtype))


ADAPTER = Adapter(applies, _config, widen)
