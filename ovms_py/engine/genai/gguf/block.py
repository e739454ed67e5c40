"""What each part of the graph is built from: one layer's view of the file, and the graph's inputs and state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as op
from openvino.op.util import Variable, VariableInfo

from ovms_py.engine.genai.gguf.architectures import ARCHITECTURES
from ovms_py.engine.genai.gguf.weights import Rows, Unservable, Weights
from ovms_py.model_files.gguf import Header

_REQUIRED: Any = object()


class Graph:
    """It has the inputs and the variables of optimum-intel's exports, by which the engine knows them."""

    def __init__(self, headers: Sequence[Header]) -> None:
        self.architecture, self.weights = ARCHITECTURES[headers[0].architecture], Weights(headers)
        self.settings, self.read_settings = {**self.architecture.defaults, **headers[0].settings}, set[str]()
        self.ids, self.mask, self.positions = (
            op.parameter([-1, -1], np.int64, name=name) for name in ("input_ids", "attention_mask", "position_ids")
        )
        self.beams = op.parameter([-1], np.int32, name="beam_idx")
        for given in (self.ids, self.mask, self.positions, self.beams):
            given.output(0).set_names({given.friendly_name})
        self.sinks: list[ov.Node] = []
        self._variables: dict[str, Variable] = {}
        self._batch = op.gather(op.shape_of(self.ids), [0], 0)

    def recall(self, name: str, shape: Sequence[int]) -> ov.Node:
        """What earlier steps kept for each sequence. A size of -1 grows with the tokens."""
        info = VariableInfo()
        info.data_shape, info.data_type, info.variable_id = ov.PartialShape([-1, *shape]), ov.Type.f32, name
        self._variables[name] = Variable(info)
        zeros = op.broadcast(np.float32(0), op.concat([self._batch, np.maximum(shape, 0, dtype=np.int64)], 0))
        return op.gather(op.read_value(zeros, self._variables[name]), self.beams, 0)

    def keep(self, name: str, value: ov.Node) -> None:
        self.sinks.append(op.assign(value, self._variables[name]))


class Block:
    """A layer, or without an `index` what lies outside the layers. Its tensors are named without `.weight`."""

    def __init__(self, graph: Graph, index: int | None = None) -> None:
        self.graph, self.architecture, self.index = graph, graph.architecture, index or 0
        self._weights, self._prefix = graph.weights, "" if index is None else f"blk.{index}."

    def setting(self, key: str, default: Any = _REQUIRED) -> Any:
        """A list has a value for each layer."""
        self.graph.read_settings.add(key)
        if (value := self.graph.settings.get(key, default)) is _REQUIRED:
            raise Unservable(f"lacks the setting {key}")
        return value[self.index] if isinstance(value, list) else value

    def has(self, name: str) -> bool:
        return self._named(name) in self._weights

    def shape(self, name: str) -> tuple[int, ...]:
        return self._weights.tensor(self._named(name)).shape

    def rows(self, name: str) -> Any:
        """All of a matrix's, to choose from."""
        return np.arange(self.shape(name)[-2])

    def part(self, inputs: ov.Node, name: str, joined: str, rows: slice) -> ov.Node:
        """A projection that newer files store as some rows of the matrix `joined`."""
        return self.linear(inputs, joined, self.rows(joined)[rows]) if self.has(joined) else self.linear(inputs, name)

    def values(self, name: str, shape: Sequence[int] | None = None, rows: Rows = None) -> ov.Node:
        return self._weights.values(self._named(name), shape, rows)

    def matrix(self, name: str, rows: Rows = None) -> ov.Node:
        return self._weights.matrix(self._named(name), rows)

    def linear(self, inputs: ov.Node, name: str, rows: Rows = None) -> ov.Node:
        product = self._weights.product(inputs, self._named(name), rows)
        return product + self.values(f"{name}.bias", [1, 1, -1], rows) if self.has(f"{name}.bias") else product

    def norm(self, inputs: ov.Node, name: str | None) -> ov.Node:
        """Over the last axis. Without a `name` it has no weights."""
        rank = len(inputs.get_output_partial_shape(0))
        if self.architecture.centres_norms:
            normed = op.mvn(inputs, [-1], True, self.setting("attention.layer_norm_epsilon"), "inside_sqrt")
        else:
            mean = op.reduce_mean(op.power(inputs, scalar(2, rank)), [-1], True)
            epsilon = scalar(self.setting("attention.layer_norm_rms_epsilon"), rank)
            normed = inputs * op.divide(scalar(1, rank), op.sqrt(mean + epsilon))
        if name is None:
            return normed
        shape = [*[1] * rank, *self.shape(name)][-rank:]
        scaled = self.values(name, shape) * normed
        return scaled + self.values(f"{name}.bias", shape) if self.has(f"{name}.bias") else scaled

    def _named(self, name: str) -> str:
        return self._prefix + (name if self._prefix + name in self._weights or "." in name else f"{name}.weight")


def scalar(value: float, rank: int = 3) -> ov.Node:
    return op.constant(np.full([1] * rank, value, np.float32))


def scaled(values: ov.Node, factor: float | None) -> ov.Node:
    """In a header, a factor of 0 means none."""
    return values * scalar(factor, len(values.get_output_partial_shape(0))) if factor and factor != 1 else values


def soft_capped(values: ov.Node, cap: float) -> ov.Node:
    limit = scalar(cap, len(values.get_output_partial_shape(0)))
    return op.tanh(values / limit) * limit
