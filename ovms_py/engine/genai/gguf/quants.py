"""GGUF's blocks of quantised weights, repacked as OpenVINO's kernels read them: integers, and a scale for each 32.

Each function takes the bytes of some rows, and gives the arrays that stand for them. Wherever it can, it keeps the
file's own scales, so that the integers are exact.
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
    """Integers and scales."""
    blocks = _blocks(kind, rows)
    if kind == "Q8_0":
        return blocks[:, 2:], blocks[:, :2]
    values = floats(kind, rows).reshape(-1, GROUP)
    if (scales := _own_scales(kind, blocks)) is None:
        scales = (np.abs(values).max(axis=1, keepdims=True) / 127).astype(np.float16)
    return _integers(values, scales), scales.astype(np.float16)


def eight_bits_with_offsets(kind: str, rows: Bytes) -> Arrays:
    """Of Q5_1 or Q5_K: integers, scales, and what to add to each group."""
    scales, lowest = _scales_and_lowest(kind, _blocks(kind, rows))
    offsets = (lowest + 16 * scales).astype(np.float16)
    return _integers(floats(kind, rows).reshape(-1, GROUP) - offsets, scales), scales.astype(np.float16), offsets


def four_bits(kind: str, rows: Bytes) -> Arrays:
    """Signed integers and scales, and unless the type is Q4_0, what to add to each group."""
    scales, lowest = _scales_and_lowest(kind, blocks := _blocks(kind, rows))
    signed, halves = _paired(_nibbles(kind, blocks)) ^ np.uint8(0x88), scales.astype(np.float16)  # each less 8
    return (signed, halves) if kind == "Q4_0" else (signed, halves, (lowest + 8 * scales).astype(np.float16))


def four_bits_with_zero_points(kind: str, rows: Bytes) -> Arrays:
    """Unsigned integers, scales, and zero points that are no whole numbers."""
    scales, lowest = _scales_and_lowest(kind, blocks := _blocks(kind, rows))
    is_flat = np.abs(scales) <= np.abs(lowest) / 2**14  # its zero point would not fit in 16 bits
    zeros = np.where(is_flat, -1, -lowest / np.where(is_flat, 1, scales))
    scales = np.where(is_flat, lowest, scales)
    return _paired(_nibbles(kind, blocks) * ~is_flat), scales.astype(np.float16), zeros.astype(np.float16)


def _blocks(kind: str, rows: Bytes) -> Bytes:
    import gguf

    return rows.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1])


def _factor(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _scales_and_lowest(kind: str, blocks: Bytes) -> tuple[Floats, Floats]:
    """Of each group of a type whose integers start at 0: its scale, and what 0 stands for."""
    from gguf.quants import Q4_K

    scales = _factor(blocks, 0)
    if not kind.endswith("_K"):
        return scales, scales * np.float32(-8) if kind == "Q4_0" else _factor(blocks, 2)
    steps, minimums = Q4_K.get_scale_min(blocks[:, 4:16])
    return (scales * steps).reshape(-1, 1), (-_factor(blocks, 2) * minimums).reshape(-1, 1)


def _own_scales(kind: str, blocks: Bytes) -> NDArray[Any] | None:
    """A scale for each group, of which its weights are whole multiples."""
    if kind in ("Q5_0", "IQ4_NL"):
        return _factor(blocks, 0)
    if kind == "MXFP4":
        return np.asarray(np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128))
    if kind == "IQ4_XS":  # a group's step has six bits, in two places
        low = (blocks[:, 4:8, None] >> np.array([0, 4]) & 15).reshape(-1, 8)
        high = (blocks[:, 2:4, None] >> np.array([0, 2, 4, 6]) & 3).reshape(-1, 8)
        return np.asarray(_factor(blocks, 0) * (low + 16 * high - 32), np.float32).reshape(-1, 1)
    if kind == "Q6_K":  # each half of a group has its own, so only the coarser half can be exact
        halves = (_factor(blocks, 208) * blocks[:, 192:208].view(np.int8)).reshape(-1, 2)
        return np.take_along_axis(halves, np.abs(halves).argmax(axis=1, keepdims=True), axis=1) / 4
    return None


def _integers(values: NDArray[Any], scales: NDArray[Any]) -> NDArray[np.int8]:
    return np.asarray(np.rint(values / np.where(scales, scales, 1)).clip(-128, 127), np.int8)


def _nibbles(kind: str, blocks: Bytes) -> Bytes:
    """A row for each group. GGUF packs the first half of some weights in the low bits, and the rest in the high."""
    packed = blocks[:, 16:].reshape(-1, GROUP) if kind == "Q4_K" else blocks[:, -GROUP // 2 :]
    return np.concatenate([packed & 15, packed >> 4], axis=1, dtype=np.uint8).reshape(-1, GROUP)


def _paired(codes: Bytes) -> Bytes:
    """OpenVINO packs neighbours."""
    return np.asarray(codes[:, 0::2] | codes[:, 1::2] << 4, np.uint8)
