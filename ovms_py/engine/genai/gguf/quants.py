"""GGUF's blocks of quantised weights, repacked as OpenVINO's kernels read them: integers, and a scale for each 32.

Each function takes the bytes of some rows, and gives the arrays that stand for them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

GROUP = 32

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Arrays = tuple[NDArray[Any], ...]


def floats(kind: str, rows: Bytes) -> Floats:
    import gguf  # it can take a second to import, which every worker would pay

    return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]), np.float32)


def eight_bits(kind: str, rows: Bytes) -> Arrays:
    """Integers and scales. Q8_0 stays exact, and any other type is rounded more finely than it already was."""
    if kind == "Q8_0":
        blocks = rows.reshape(-1, 2 + GROUP)
        return blocks[:, 2:], blocks[:, :2]
    values = floats(kind, rows).reshape(-1, GROUP)
    scales = (np.abs(values).max(axis=1, keepdims=True) / 127).astype(np.float16)
    values /= np.where(scales, scales, 1)
    return np.rint(values, out=values).clip(-127, 127).astype(np.int8), scales


def four_bits(kind: str, rows: Bytes) -> Arrays:
    """Signed integers and scales, and unless the type is Q4_0, what to add to each group."""
    codes, scales, lowest = _unpacked(kind, rows)
    halves = scales.astype(np.float16)
    signed = _paired(codes) ^ np.uint8(0x88)  # less 8, in two's complement
    return (signed, halves) if kind == "Q4_0" else (signed, halves, (lowest + 8 * scales).astype(np.float16))


def four_bits_with_zero_points(kind: str, rows: Bytes) -> Arrays:
    """Unsigned integers, scales, and zero points that are no whole numbers."""
    codes, scales, lowest = _unpacked(kind, rows)
    is_flat = np.abs(scales) <= np.abs(lowest) / 2**14  # its zero point would not fit in 16 bits
    zeros = np.where(is_flat, -1, -lowest / np.where(is_flat, 1, scales))
    scales = np.where(is_flat, lowest, scales)
    return _paired(codes * ~is_flat), scales.astype(np.float16), zeros.astype(np.float16)


def _unpacked(kind: str, rows: Bytes) -> tuple[Bytes, Floats, Floats]:
    """A row for each group: its integers from 0 to 15, its scale, and what 0 stands for."""
    import gguf

    blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1])
    factors = blocks[:, :4].view(np.float16)
    scales = factors[:, :1].astype(np.float32)
    if kind == "Q4_K":  # 32 bytes hold two groups
        steps, minimums = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
        scales, lowest, packed = scales * steps, -factors[:, 1:].astype(np.float32) * minimums, blocks[:, 16:]
        packed = packed.reshape(-1, GROUP)
    else:  # 16 bytes hold a group's two halves
        lowest, packed = -8 * scales if kind == "Q4_0" else factors[:, 1:].astype(np.float32), blocks[:, -16:]
    return _nibbles(packed), scales.reshape(-1, 1), lowest.reshape(-1, 1)


def _nibbles(packed: Bytes) -> Bytes:
    """GGUF packs the first half of a row in the low bits, and the second half in the high ones."""
    return np.concatenate([packed & 15, packed >> 4], axis=1).reshape(-1, GROUP)


def _paired(codes: Bytes) -> Bytes:
    """OpenVINO packs neighbours."""
    return codes[:, 0::2] | codes[:, 1::2] << 4
