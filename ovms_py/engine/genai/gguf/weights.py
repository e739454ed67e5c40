"""A GGUF file's tensors as constants of a graph.

While the graph is built, a parameter stands in for each constant. So building it needs only the header, and saving it
needs little memory: the weights go from one file to the other a piece at a time.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import openvino as ov
import openvino.opset13 as op
from numpy.typing import NDArray

from ovms_py.engine.genai.gguf import quants
from ovms_py.engine.genai.gguf.quants import GROUP
from ovms_py.model_files.gguf import FLOAT_TYPES, FOUR_BIT_TYPES, OFFSET_TYPES, Header, Tensor
from ovms_py.progress import Phase, Progress, report

Rows = NDArray[np.intp] | None  # those to take of a tensor, in order; None takes all
_Layout = tuple[ov.Type, Sequence[int]]

_PIECE = 2**21  # weights
_THREADS = 4
_ALIGNMENT = 64
_WIDENS = "widens"  # starts the name of a conversion that OpenVINO is not to fold into a wider constant
_FLOATS = {"F32": ov.Type.f32, "F16": ov.Type.f16, "BF16": ov.Type.bf16}


class Unservable(Exception):
    """Its text goes on from the file's name."""


@dataclass(frozen=True)
class _Copy:
    """How one tensor becomes one or more constants."""

    part: int
    tensor: Tensor
    rows: Rows
    repack: Callable[[quants.Bytes], quants.Arrays]
    constants: Sequence[ov.Node]

    @property
    def length(self) -> int:
        return self.tensor.rows if self.rows is None else len(self.rows)


class Weights:
    def __init__(self, headers: Sequence[Header]) -> None:
        self._tensors = {name: (at, it) for at, header in enumerate(headers) for name, it in header.tensors.items()}
        self._copies: list[_Copy] = []
        self.unused = set(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def stand_ins(self) -> list[ov.Node]:
        return [constant for copy in self._copies for constant in copy.constants]

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise Unservable(f"lacks the tensor {name}")
        return self._tensors[name][1]

    def values(self, name: str, shape: Sequence[int] | None = None, rows: Rows = None) -> ov.Node:
        """A small tensor, in float32. Of a vector, `rows` are its elements."""
        tensor = self.tensor(name)
        taken, rows = (rows, None) if len(tensor.shape) == 1 else (None, rows)
        count = math.prod(self._shape(tensor, rows)) if taken is None else len(taken)
        layout = ov.Type.f32, np.empty(count, np.bool_).reshape(shape or self._shape(tensor, rows)).shape

        def repack(data: quants.Bytes) -> quants.Arrays:
            return (quants.floats(tensor.kind, data)[:, slice(None) if taken is None else taken],)

        return self._constants(name, rows, repack, layout)[0]

    def matrix(self, name: str, rows: Rows = None) -> ov.Node:
        """In float32, by operations that the plugins fuse into whatever reads it."""
        kind, shape = self.tensor(name).kind, self._shape(self.tensor(name), rows)
        if kind in FLOAT_TYPES:
            [stored] = self._constants(name, rows, lambda data: (data,), (_FLOATS[kind], shape))
            return stored if kind == "F32" else op.convert(stored, "f32", name=f"{_WIDENS}.{stored.friendly_name}")
        codes, groups = _grouped(shape)
        if kind not in FOUR_BIT_TYPES:
            parts = self._constants(name, rows, partial(quants.eight_bits, kind), (ov.Type.i8, codes), groups)
        elif kind == "Q4_0":
            parts = self._constants(name, rows, partial(quants.four_bits, kind), (ov.Type.i4, codes), groups)
        else:
            repack = partial(quants.four_bits_with_zero_points, kind)
            parts = self._constants(name, rows, repack, (ov.Type.u4, codes), groups, groups)
        return _decompressed(shape, *parts)

    def product(self, inputs: ov.Node, name: str, rows: Rows = None) -> ov.Node:
        """`inputs` is [batch, tokens, channels].

        With zero points that are no whole numbers, the CPU would multiply in floats. So what they add to each group
        is a product of its own, with the sums of the groups of inputs, which is 32 times smaller.
        """
        kind, shape = self.tensor(name).kind, self._shape(self.tensor(name), rows)
        if kind not in OFFSET_TYPES:
            return op.matmul(inputs, self.matrix(name, rows), False, True)
        codes, groups = _grouped(shape)
        is_narrow = kind in FOUR_BIT_TYPES
        repack = partial(quants.four_bits if is_narrow else quants.eight_bits_with_offsets, kind)
        layouts = (ov.Type.i4 if is_narrow else ov.Type.i8, codes), groups, (ov.Type.f16, codes[:-1])
        *parts, offsets = self._constants(name, rows, repack, *layouts)
        sums = op.reduce_sum(op.reshape(inputs, [0, 0, *codes[1:]], True), -1)
        offsets = op.convert(offsets, "f32", name=f"{_WIDENS}.{offsets.friendly_name}")
        return op.matmul(inputs, _decompressed(shape, *parts), False, True) + op.matmul(sums, offsets, False, True)

    @property
    def size(self) -> int:
        return sum(map(_size, self.stand_ins))

    def save(self, model: ov.Model, parts: Sequence[Path], xml: Path) -> None:
        """Raises OSError."""
        ov.save_model(model, xml, compress_to_fp16=False)
        graph, weights = ElementTree.parse(xml), xml.with_suffix(".bin")
        sizes, starts, end = {it.friendly_name: _size(it) for it in self.stand_ins}, {}, weights.stat().st_size
        for layer in graph.iterfind("layers/layer"):
            if (name := layer.attrib["name"]) in sizes:
                starts[name] = end + -end % _ALIGNMENT
                end = starts[name] + sizes[name]
                layer.set("type", "Const")
                layer.findall("data")[0].attrib |= {"offset": str(starts[name]), "size": str(sizes[name])}
            elif name.startswith(_WIDENS):
                notes = ElementTree.SubElement(layer, "rt_info")
                ElementTree.SubElement(notes, "attribute", name="decompression", version="0")
        graph.write(xml)

        def write(copy: _Copy, first: int, last: int) -> int:
            tensor, written = copy.tensor, 0
            stored = np.memmap(parts[copy.part], np.uint8, "r", tensor.offset, tensor.size).reshape(tensor.rows, -1)
            data = np.array(stored[first:last] if copy.rows is None else stored[copy.rows[first:last]])
            with weights.open("r+b") as file:
                for constant, values in zip(copy.constants, copy.repack(data), strict=True):
                    file.seek(starts[constant.friendly_name] + first * sizes[constant.friendly_name] // copy.length)
                    written += file.write(values.tobytes())
            return written

        pieces = []
        for copy in self._copies:
            step = max(1, _PIECE // copy.tensor.shape[-1])
            pieces += [(copy, first, first + step) for first in range(0, copy.length, step)]
        threads, done, total = ThreadPoolExecutor(_THREADS), 0, self.size
        try:
            for written in threads.map(lambda piece: write(*piece), pieces):
                report(Progress(Phase.CONVERT, "converting the GGUF file", done := done + written, total))
        finally:
            threads.shutdown(cancel_futures=True)

    def _constants(self, name: str, rows: Rows, repack: Callable[[Any], quants.Arrays], *layouts: _Layout) -> list[Any]:
        part, tensor = self._tensors[name]
        label = f"{name}.{len(self._copies)}"
        constants = [op.parameter(list(shape), kind, name=f"{label}.{at}") for at, (kind, shape) in enumerate(layouts)]
        if rows is not None and len(tensor.shape) == 3:  # the same rows of each expert
            rows = (np.arange(tensor.shape[0])[:, None] * tensor.shape[1] + rows).ravel()
        self._copies.append(_Copy(part, tensor, rows, repack, constants))
        self.unused.discard(name)
        return constants

    @staticmethod
    def _shape(tensor: Tensor, rows: Rows) -> tuple[int, ...]:
        return tensor.shape if rows is None else (*tensor.shape[:-2], len(rows), tensor.shape[-1])


def _grouped(shape: Sequence[int]) -> tuple[list[int], _Layout]:
    """The shape of the integers, and the layout of a number for each group."""
    groups = [*shape[:-1], shape[-1] // GROUP]
    return [*groups, GROUP], (ov.Type.f16, [*groups, 1])


def _decompressed(shape: Sequence[int], codes: ov.Node, scales: ov.Node, zeros: ov.Node | None = None) -> ov.Node:
    values = op.convert(codes, "f16")
    scaled = (values if zeros is None else values - zeros) * scales
    return op.convert(op.reshape(scaled, list(shape), False), "f32")


def _size(constant: ov.Node) -> int:
    return int(math.prod(constant.shape) * constant.get_element_type().bitwidth // 8)
