"""How the CPU and GPU plugins of OpenVINO 2026.4 lay out a block of the KV cache.

Each layer has a tensor for keys and one for values. Below 16 bits, every group of numbers has a scale and a zero point:
for keys a group is one channel of several tokens, and for values one token's head.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ovms_py.engine.genai.cache_contents import CacheContents, Heads
from ovms_py.settings import SchedulerSettings

CPU_BLOCK, _GPU_BLOCK, _XATTENTION_BLOCK = 32, 16, 256  # in tokens
_BITS = {"u3": 3, "u4": 4, "i4": 4, "u8": 8, "i8": 8, "f32": 32}  # the others have 16


@dataclass(frozen=True)
class Layout:
    block: int  # tokens
    key_bits: int
    value_bits: int
    scale_bytes: int  # a scale and its zero point
    key_tokens: int | None  # in a group of keys; None if keys are grouped like values
    row_alignment: int = 1  # in bytes

    def block_bytes(self, heads: Heads) -> int:
        """What one block takes of one tensor."""
        bits = self.key_bits if heads.are_keys else self.value_bits
        row = heads.size * bits / 8
        if bits < 16 and heads.are_keys and self.key_tokens:
            row += heads.size * self.scale_bytes / self.key_tokens
        elif bits < 16:
            row = math.ceil(row / self.row_alignment) * self.row_alignment + self.scale_bytes
        return math.ceil(row * heads.count * self.block)


def cpu_layout(contents: CacheContents, properties: Mapping[str, Any]) -> Layout:
    def bits(part: str) -> int:
        keys = f"{part}_CACHE_PRECISION", "KV_CACHE_PRECISION"
        named = (given[key] for given in (properties, contents.options) for key in keys if key in given)
        return 32 if properties.get("EXECUTION_MODE_HINT") == "ACCURACY" else _bits(next(named, "u8"))

    key_tokens = None if _groups_keys_by_token(properties) else CPU_BLOCK
    return Layout(CPU_BLOCK, bits("KEY"), bits("VALUE"), scale_bytes=8, key_tokens=key_tokens)


def gpu_layout(contents: CacheContents, properties: Mapping[str, Any], scheduler: SchedulerSettings) -> Layout:
    has_xattention = (scheduler.sparse_attention_config or {}).get("mode") == "XATTENTION"
    by_token = _groups_keys_by_token(properties) or (scheduler.cache_eviction_config or {}).get("apply_rotation")
    # With XAttention, 8 bits are the safe guess.
    default = "u4" if contents.has_4_bit_weights and not (by_token or has_xattention) else "i8"
    bits = _bits({**contents.options, **properties}.get("KV_CACHE_PRECISION", default))
    is_f32 = properties.get("INFERENCE_PRECISION_HINT") == "f32" or properties.get("EXECUTION_MODE_HINT") == "ACCURACY"
    return Layout(
        _XATTENTION_BLOCK if has_xattention else _GPU_BLOCK,
        bits,
        bits,
        scale_bytes=8 if is_f32 else 4,
        key_tokens=None if by_token else _GPU_BLOCK,
        row_alignment=16,
    )


def _bits(precision: object) -> int:
    return _BITS.get(str(precision).lower(), 16)


def _groups_keys_by_token(properties: Mapping[str, Any]) -> bool:
    return properties.get("KEY_CACHE_QUANT_MODE") == "BY_TOKEN"
