"""Rotary position embeddings, with each way in which a GGUF file stretches them over a longer context."""

import math

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import NDArray

from ovms_py.engine.genai.gguf.block import Block, scalar, scaled
from ovms_py.engine.genai.gguf.weights import Unservable

_END = np.iinfo(np.int64).max


class Rope:
    """For all the layers with a sliding window, or for all those without."""

    def __init__(self, model: Block, head_size: int, *, has_window: bool) -> None:
        is_scaled = model.architecture.scales_window_rope or not has_window
        self.size = model.setting("rope.dimension_count", head_size)
        base = model.setting("rope.freq_base", 10_000)
        if has_window:
            self.size = model.setting("rope.dimension_count_swa", self.size)
            base = model.setting("rope.freq_base_swa", base if is_scaled else 10_000)
        if not 0 < self.size <= head_size:
            raise Unservable(f"rotates {self.size} values of a head that has {head_size}")
        self._rest = head_size - self.size
        frequencies, magnitude = float(base) ** -(np.arange(0, self.size, 2) / self.size), 1.0
        if is_scaled:
            frequencies, magnitude = _stretched(model, frequencies, base)
        column = op.constant(frequencies.astype(np.float32).reshape(1, -1, 1))
        if is_scaled and (divisors := _divisors(model)):
            column = column / model.values(divisors, [1, -1, 1])
        positions = op.convert(op.unsqueeze(model.graph.positions, 1), "f32")
        angles = op.transpose(op.matmul(column, positions, False, False), [0, 2, 1])
        angles = op.concat([angles, angles], -1)
        self._cos, self._sin = (op.unsqueeze(scaled(wave(angles), magnitude), 1) for wave in (op.cos, op.sin))

    def rotate(self, heads: ov.Node) -> ov.Node:
        """`heads` is [batch, heads, tokens, size]. The plugins fuse these operations only in this form."""
        part = _channels(heads, 0, self.size) if self._rest else heads
        turned = op.concat(
            [_channels(part, self.size // 2, _END) * scalar(-1, 4), _channels(part, 0, self.size // 2)], -1
        )
        rotated = part * self._cos + turned * self._sin
        return op.concat([rotated, _channels(heads, self.size, _END)], -1) if self._rest else rotated

    def halves_from_pairs(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """The order of a projection's rows in which rotating a head's halves does what rotating its pairs did."""
        heads = rows.reshape(-1, self.size + self._rest)
        return np.hstack([heads[:, 0 : self.size : 2], heads[:, 1 : self.size : 2], heads[:, self.size :]]).ravel()


def _channels(heads: ov.Node, start: int, stop: int) -> ov.Node:
    return op.slice(heads, [start], [stop], [1], [3])


def _divisors(model: Block) -> str | None:
    """The tensor that has one for each frequency, as Llama 3 and LongRoPE do.

    LongRoPE has two. A sequence cannot change over as it grows, since its cached keys are already rotated.
    """
    if not model.has("rope_factors_long"):
        return "rope_freqs" if model.has("rope_freqs") else None
    model.graph.weights.unused -= {"rope_factors_long.weight", "rope_factors_short.weight"}
    is_long = model.setting("context_length") > model.setting("rope.scaling.original_context_length")
    return "rope_factors_long" if is_long else "rope_factors_short"


def _stretched(model: Block, frequencies: NDArray[np.float64], base: float) -> tuple[NDArray[np.float64], float]:
    """The frequencies, and the length of the rotated vectors."""
    kind, magnitude = model.setting("rope.scaling.type", "linear"), model.setting("rope.scaling.attn_factor", 1)
    factor = model.setting("rope.scaling.factor", model.setting("rope.scale_linear", 1)) or 1
    if kind in ("none", "longrope"):
        return frequencies, magnitude
    if kind == "linear":
        return frequencies / factor, magnitude
    if kind != "yarn":
        raise Unservable(f"has RoPE scaling of the unknown type {kind!r}")
    context = model.setting("rope.scaling.original_context_length", model.setting("context_length"))

    def index_that_turns(times: float) -> float:
        return len(frequencies) * math.log(context / (2 * math.pi * times)) / math.log(base)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    # YaRN leaves the fast frequencies as they are, slows the slow ones, and blends those between.
    fast = index_that_turns(model.setting("rope.scaling.yarn_beta_fast", 32))
    slow = index_that_turns(model.setting("rope.scaling.yarn_beta_slow", 1))
    if model.setting("rope.scaling.yarn_truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(frequencies) - 1)
    slowed = ((np.arange(len(frequencies)) - fast) / max(slow - fast, 0.001)).clip(0, 1)
    # As in llama.cpp, `yarn_attn_factor` is ignored: in some files it replaces this growth, in others it scales it.
    magnitude *= growth(1) / growth(model.setting("rope.scaling.yarn_log_multiplier", 0))
    return frequencies * (1 - slowed + slowed / factor), magnitude
