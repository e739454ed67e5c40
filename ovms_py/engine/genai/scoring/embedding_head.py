"""From a text's hidden states to its vector: pooling and the layers after it, as in sentence-transformers."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy

from ovms_py.engine.genai.scoring.tensor_files import Tensor, read_tensors
from ovms_py.errors import SetupError
from ovms_py.model_files.sentence_modules import Activation, Dense, Layer, LayerNorm, Mode, Modules, Normalize

_Step = Callable[[Tensor], Any]

# Each takes the states of the tokens that count, and their positions from 1.
_POOLINGS: Mapping[Mode, Callable[[Tensor, Tensor], Any]] = {
    "cls": lambda states, _: states[0],
    "lasttoken": lambda states, _: states[-1],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / math.sqrt(len(states)),
    "weightedmean": lambda states, positions: positions @ states / positions.sum(),
}
_ACTIVATIONS: Mapping[Activation, _Step] = {
    "Identity": lambda x: x,
    "Tanh": numpy.tanh,
    "Sigmoid": lambda x: sigmoid(x),
    "ReLU": lambda x: numpy.maximum(x, 0),
    "LeakyReLU": lambda x: numpy.maximum(x, 0.01 * x),
    "ELU": lambda x: numpy.maximum(x, 0) + numpy.expm1(numpy.minimum(x, 0)),
    "GELU": lambda x: x * (1 + numpy.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "SiLU": lambda x: x * sigmoid(x),
    "Softplus": lambda x: numpy.logaddexp(x, 0),
    "Mish": lambda x: x * numpy.tanh(numpy.logaddexp(x, 0)),
}


def sigmoid(x: Any) -> Any:
    return numpy.exp(-numpy.logaddexp(-x, 0))


class EmbeddingHead:
    """No `modes` stands for a graph that has pooled already."""

    def __init__(self, modules: Modules, modes: Sequence[Mode], width: int, *, normalize: bool) -> None:
        layers = list(modules.layers)
        if not normalize and layers[-1:] == [Normalize()]:  # or the setting would have no effect on most models
            layers.pop()
        self._modes, self._normalize, self._size = modes, normalize, modules.truncate_dim
        self._steps: list[_Step] = []
        trial = numpy.zeros(width * max(len(modes), 1), numpy.float32)
        for layer in layers:
            self._steps.append(_step(layer, len(trial)))
            trial = self._steps[-1](trial)

    def __call__(self, states: Tensor, skipped: int = 0) -> Tensor:
        """The first `skipped` tokens are left out of the pooling, unless there is no other."""
        vector = states
        if self._modes:
            skipped = min(skipped, len(states) - 1)
            positions = numpy.arange(skipped + 1, len(states) + 1, dtype=numpy.float32)
            vector = numpy.concatenate([_POOLINGS[mode](states[skipped:], positions) for mode in self._modes])
        for step in self._steps:
            vector = step(vector)
        return _unit(vector[: self._size]) if self._normalize else vector[: self._size]


def _step(layer: Layer, width: int) -> _Step:
    if isinstance(layer, Normalize):
        return _unit
    tensors = read_tensors(layer.weights)

    def weight(name: str, size: int = width) -> Tensor:
        if name not in tensors:
            raise SetupError(f"{layer.weights} lacks {name}.")
        if tensors[name].shape[-1] != size:
            raise SetupError(
                f"{layer.weights} is for vectors of {tensors[name].shape[-1]} numbers, but these have {size}. "
                "If pooling is set by a flag or in graph.pbtxt, remove it."
            )
        return tensors[name]

    if isinstance(layer, LayerNorm):
        scale, shift = weight("norm.weight"), weight("norm.bias")
        return lambda x: (x - x.mean()) / numpy.sqrt(x.var() + 1e-5) * scale + shift
    return _dense(layer, weight, width)


def _dense(layer: Dense, weight: Callable[[str, int], Tensor], width: int) -> _Step:
    matrix, activation = weight("linear.weight", width), _ACTIVATIONS[layer.activation]
    bias = weight("linear.bias", len(matrix)) if layer.bias else 0
    projection = weight("residual.weight", width) if layer.residual and len(matrix) != width else None

    def dense(x: Tensor) -> Any:
        result = activation(matrix @ x + bias)
        return result + (x if projection is None else projection @ x) if layer.residual else result

    return dense


def _unit(vector: Tensor) -> Tensor:
    return vector / max(float(numpy.linalg.norm(vector)), 1e-12)
