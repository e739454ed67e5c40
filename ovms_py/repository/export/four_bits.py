"""The 4-bit matrices of a graph, as NNCF stores them: whole numbers, less a zero if there is one, times a step."""

import math
from collections.abc import Iterator
from typing import Any

import openvino
import torch

from ovms_py.repository.export.rounding import Grid

_LOWEST = {"u4": 0, "i4": -8}


class Matrix:
    def __init__(self, whole: Any, zeros: Any | None, steps: Any) -> None:
        self._whole, self._zeros, self._steps = whole, zeros, steps
        self.size, self.rows = math.prod(whole.shape), int(whole.shape[0])
        self.columns = self.size // self.rows

    def grid(self, rows: int) -> Grid:
        """Of the first `rows`."""
        steps = torch.tensor(self._steps.data.reshape(self.rows, -1)[:rows]).float()
        zeros = _unpacked(self._zeros, steps.numel()).view_as(steps) if self._zeros else torch.zeros_like(steps)
        # The step of a group of zeros can be too small for 16 bits.
        return Grid(steps.where(steps != 0, torch.finfo().tiny), zeros.float(), _LOWEST[_type(self._whole)])

    def was_rounded_from(self, weights: torch.Tensor) -> bool:
        """Names do not tell: an export renames layers, and cuts some in two."""
        return self._starts_near(weights[:1]) and self._starts_near(weights)

    def replace(self, whole: torch.Tensor) -> None:
        nibbles = whole.flatten().view(torch.uint8) & 15
        tensor = openvino.Tensor(self._whole.get_element_type(), self._whole.shape)
        tensor.data.view("u1")[:] = (nibbles[0::2] | nibbles[1::2] << 4).numpy()
        constant = openvino.op.Constant(tensor)
        constant.friendly_name = self._whole.friendly_name
        self._whole.output(0).replace(constant.output(0))

    def _starts_near(self, weights: torch.Tensor) -> bool:
        grid = self.grid(len(weights))
        gaps = (grid.weights(_unpacked(self._whole, weights.numel())) - weights).abs_()
        # A whole step, since one end of a symmetric grid is cut short.
        return bool((gaps.view(*grid.steps.shape, -1).amax(-1) <= 1.1 * grid.steps.abs() + 1e-6).all())


def matrices(graph: openvino.Model) -> Iterator[Matrix]:
    """In the order in which they are used."""
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "Multiply":
            whole, steps = _sources(node)
            whole, zeros = _sources(whole) if whole.get_type_name() == "Subtract" else (whole, None)
            if _type(whole) in _LOWEST and _type(steps) in ("f16", "f32"):
                yield Matrix(whole, zeros, steps)


def _sources(node: Any) -> list[Any]:
    nodes = [value.get_node() for value in node.input_values()]
    return [_sources(each)[0] if each.get_type_name() == "Convert" else each for each in nodes]


def _type(node: Any) -> str:
    """Of a constant."""
    return str(node.get_element_type().get_type_name()) if node.get_type_name() == "Constant" else ""


def _unpacked(constant: Any, count: int) -> torch.Tensor:
    """The first `count` numbers. A byte holds two, and the earlier one in its low half."""
    pairs = torch.tensor(constant.data.view("i1")[: (count + 1) // 2])
    signed = torch.stack([pairs << 4 >> 4, pairs >> 4], 1).flatten()[:count]
    return signed if _LOWEST[_type(constant)] else signed & 15
