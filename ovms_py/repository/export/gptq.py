"""The stage that quantises 4-bit weights again with GPTQ (Frantar et al., 2022), calibrated on calibration.toml.

optimum rounds each weight to its nearest level. GPTQ quantises one column at a time, and lets the later columns make up
for its error, as far as their inputs are correlated. NNCF has GPTQ too, but takes hours where this takes minutes.

Only the integers change. The scales, the zero points and the graph stay as they were exported, and so does the speed.
"""

import json
import math
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import openvino
import torch

from io_processing.conversation import Conversation, Message, Tool, ToolCall
from ovms_py.errors import InvalidRequest
from ovms_py.model_files.layout import language_graph
from ovms_py.model_files.provenance import Check
from ovms_py.processor import Processor, read_processor
from ovms_py.repository.export.architectures import has_experts
from ovms_py.repository.export.conversion import CALIBRATION, Conversion
from ovms_py.repository.export.source import source_model
from ovms_py.settings import ModelSettings

_LEVELS = 16
_LOWEST_LEVEL = {"u4": 0, "i4": -8}
_BLOCK = 128  # columns whose errors reach the others in one matrix product
_HESSIAN_ROWS = 1024  # computed at a time
# Added to the Hessian's diagonal, as a share of it. The samples are few, and other text has other correlations.
_DAMPING = 0.05
# The cap on a token's norm, over the median's. A text's first token can have 10,000 times that, and would dominate.
_MAX_TOKEN_NORM = 4


def calibrate(conversion: Conversion) -> Check:
    """Writes the new graph to `conversion.calibrated`."""
    path = language_graph(conversion.output)
    assert path
    graph = openvino.Core().read_model(path)
    matrices = list(int4_matrices(graph))
    model, _ = source_model.load(replace(conversion, base=None, adapter=None))  # any adapter is merged into the source
    if reason := _why_not(model):
        return Check(CALIBRATION, "not run", reason)

    # Padded on the right, where no token of a text attends to the padding.
    texts = [torch.tensor(text) for text in calibration_ids(conversion.output)]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-1)
    with _LayerByLayer(matrices, is_text := ids >= 0) as layers:
        model(input_ids=ids.clamp(min=0), use_cache=False, logits_to_keep=1)
    if not (done := len(matrices) - len(layers.waiting)):
        return Check(CALIBRATION, "not run", "no 4-bit matrix of the export is one of the source's")

    openvino.save_model(graph, conversion.calibrated / path.name, compress_to_fp16=False)
    return Check(CALIBRATION, "passed", f"{done} of {len(matrices)} matrices, on {int(is_text.sum())} tokens")


def _why_not(model: Any) -> str | None:
    if has_experts(model.config.get_text_config().to_dict()):
        return "each of its experts would read too few tokens"
    if any("Mamba" in type(layer).__name__ for layer in model.modules()):
        return "on a CPU, transformers needs too much memory for Mamba layers"
    return None


@dataclass(frozen=True)
class Grid:
    """weight = (level - zero point) * scale. In each row, a group of columns shares one scale and one zero point."""

    scales: torch.Tensor
    zero_points: torch.Tensor
    lowest: int  # level

    def dequantise(self, levels: torch.Tensor) -> torch.Tensor:
        groups = levels.reshape(*self.scales.shape, -1)
        return ((groups - self.zero_points[..., None]) * self.scales[..., None]).flatten(1)


class Hessian:
    """The second moments of a layer's inputs, factorised. `samples` has a row for each token."""

    def __init__(self, samples: torch.Tensor) -> None:
        samples = samples.float()
        norms = torch.linalg.vector_norm(samples, dim=1, keepdim=True) + 1e-12
        samples = samples * (_MAX_TOKEN_NORM * norms.median() / norms).clamp(max=1)
        # GPTQ's act-order: the largest input is last and is quantised first, so all the others can make up for it.
        self.order = torch.linalg.vector_norm(samples, dim=0).argsort()
        samples = samples[:, self.order]
        moments = samples.new_zeros(len(self.order), len(self.order))
        for start in range(0, len(moments), _HESSIAN_ROWS):  # only the lower half is read
            end = start + _HESSIAN_ROWS
            moments[start:end, :end] = samples[:, start:end].T @ samples[:, :end]
        variances = moments.diagonal()
        variances += _DAMPING * (variances + variances.median()) + 1e-12  # an input may be zero throughout
        self.shares = torch.linalg.cholesky(moments)  # [i, j]: how much of column i's error column j takes on
        self.shares /= self.shares.diagonal().clone()


def quantise(weights: torch.Tensor, grid: Grid, hessian: Hessian) -> torch.Tensor:
    """The levels on `grid` with which the layer's output comes nearest to its output with `weights`."""
    groups = (hessian.order // (weights.shape[1] // grid.scales.shape[1])).tolist()
    # Transposed, so that a column is contiguous in memory.
    scales, zero_points = grid.scales.T.contiguous(), grid.zero_points.T.contiguous()
    errors = weights.T[hessian.order].float().contiguous()  # a column's weights, until it is quantised
    levels = torch.empty_like(errors, dtype=torch.int8)
    for end in range(len(errors), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = errors[start:end].addmm(hessian.shares[end:, start:end].T, errors[end:])
        shares = hessian.shares[start:end, start:end].T.contiguous()
        for column in reversed(range(start, end)):
            at, scale, zero = column - start, scales[groups[column]], zero_points[groups[column]]
            target = targets[at].addmv(errors[column + 1 : end].T, shares[at, at + 1 :])
            nearest = zero.addcdiv(target, scale).round_().clamp_(grid.lowest, grid.lowest + _LEVELS - 1)
            levels[column] = nearest
            errors[column].addcmul_(zero - nearest, scale)
    return levels[hessian.order.argsort()].T.contiguous()


class Int4Matrix:
    """The constants in which NNCF stores one 4-bit matrix of a graph. A symmetric one has no zero points."""

    def __init__(self, levels: Any, zero_points: Any | None, scales: Any) -> None:
        self._levels, self._zero_points, self._scales = levels, zero_points, scales
        self.rows = int(levels.shape[0])
        self.columns = math.prod(levels.shape) // self.rows

    def grid(self, rows: int) -> Grid:
        """Of the first `rows`."""
        scales = torch.tensor(self._scales.data.reshape(self.rows, -1)[:rows]).float()
        zeros = _unpack(self._zero_points, scales.numel()) if self._zero_points else torch.zeros_like(scales)
        # The scale of a group of zeros can be too small for 16 bits.
        scales = scales.where(scales != 0, torch.finfo().tiny)
        return Grid(scales, zeros.view_as(scales).float(), _LOWEST_LEVEL[_constant_type(self._levels)])

    def was_quantised_from(self, weights: torch.Tensor) -> bool:
        """Judged by the values, since an export renames layers and splits some in two."""
        return self._starts_near(weights[:1]) and self._starts_near(weights)

    def replace(self, levels: torch.Tensor) -> None:
        nibbles = levels.flatten().view(torch.uint8) & 15
        tensor = openvino.Tensor(self._levels.get_element_type(), self._levels.shape)
        tensor.data.view("u1")[:] = (nibbles[0::2] | nibbles[1::2] << 4).numpy()
        constant = openvino.op.Constant(tensor)
        constant.friendly_name = self._levels.friendly_name
        self._levels.output(0).replace(constant.output(0))

    def _starts_near(self, weights: torch.Tensor) -> bool:
        grid = self.grid(len(weights))
        gaps = (grid.dequantise(_unpack(self._levels, weights.numel())) - weights).abs_()
        # Within a whole level, not half of one, since one end of a symmetric grid is clipped.
        return bool((gaps.view(*grid.scales.shape, -1).amax(-1) <= 1.1 * grid.scales.abs() + 1e-6).all())


def int4_matrices(graph: openvino.Model) -> Iterator[Int4Matrix]:
    """In the order in which they are used."""
    for node in graph.get_ordered_ops():
        if node.get_type_name() == "Multiply":
            levels, scales = _operands(node)
            levels, zero_points = _operands(levels) if levels.get_type_name() == "Subtract" else (levels, None)
            if _constant_type(levels) in _LOWEST_LEVEL and _constant_type(scales) in ("f16", "f32"):
                yield Int4Matrix(levels, zero_points, scales)


def _operands(node: Any) -> list[Any]:
    nodes = [value.get_node() for value in node.input_values()]
    return [_operands(each)[0] if each.get_type_name() == "Convert" else each for each in nodes]


def _constant_type(node: Any) -> str:
    return str(node.get_element_type().get_type_name()) if node.get_type_name() == "Constant" else ""


def _unpack(constant: Any, count: int) -> torch.Tensor:
    """The first `count` numbers. A byte holds two, and the earlier one in its low half."""
    pairs = torch.tensor(constant.data.view("i1")[: (count + 1) // 2])
    signed = torch.stack([pairs << 4 >> 4, pairs >> 4], 1).flatten()[:count]
    return signed if _LOWEST_LEVEL[_constant_type(constant)] else signed & 15


class _LayerByLayer(source_model.LinearInFloat32):
    """Quantises each matrix as the forward pass reaches it, so later layers get their inputs as when served."""

    def __init__(self, matrices: Iterable[Int4Matrix], is_text: torch.Tensor) -> None:
        super().__init__()
        self.waiting, self._is_text = list(matrices), is_text
        self._last: tuple[torch.Tensor, Hessian] | None = None

    def linear(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if inputs.shape[:-1] != self._is_text.shape:
            return super().linear(inputs, weight, bias)
        samples, weight = inputs[self._is_text], weight.to(torch.float32, copy=True)
        for matrix, rows in self._quantised_from(weight):
            grid = matrix.grid(matrix.rows)
            levels = quantise(rows, grid, self._hessian(samples))
            matrix.replace(levels)
            self.waiting.remove(matrix)
            rows.copy_(grid.dequantise(levels))
        product = inputs.new_zeros(*self._is_text.shape, len(weight))
        product[self._is_text] = super().linear(samples, weight, bias)
        return product

    def _quantised_from(self, weight: torch.Tensor) -> Iterator[tuple[Int4Matrix, torch.Tensor]]:
        start = 0
        for matrix in list(self.waiting):
            rows = weight[start : start + matrix.rows]
            if rows.shape == (matrix.rows, matrix.columns) and matrix.was_quantised_from(rows):
                yield matrix, rows
                start += matrix.rows

    def _hessian(self, samples: torch.Tensor) -> Hessian:
        """The last one is kept, since the query, key and value projections have the same inputs."""
        if not (self._last and self._last[0].equal(samples)):
            self._last = samples, Hessian(samples)
        return self._last[1]


def calibration_ids(model: Path) -> list[Sequence[int]]:
    """The conversations of calibration.toml, as the server would render them for this model."""
    processor = read_processor(ModelSettings(model.name, model, text_only=True))
    return [_render(processor, conversation)[: processor.context_length] for conversation in conversations()]


def conversations() -> list[Conversation]:
    written = tomllib.loads(Path(__file__).with_name("calibration.toml").read_text(encoding="utf-8"))
    return [_conversation(**each) for each in written["conversations"]]


def _conversation(messages: list[dict[str, Any]], tools: str = "[]") -> Conversation:
    turns: list[Message] = []
    unanswered: list[ToolCall] = []
    for number, message in enumerate(messages):
        calls = [
            ToolCall(call["name"], json.dumps(call["arguments"]), f"call{number:03}{index:02}")
            for index, call in enumerate(message.pop("calls", ()))
        ]
        unanswered += calls
        answers = unanswered.pop(0).id if message["role"] == "tool" else ""
        turns.append(Message(**message, tool_calls=calls, tool_call_id=answers))
    return Conversation(turns, [Tool(**tool) for tool in json.loads(tools)])


def _render(processor: Processor, conversation: Conversation) -> Sequence[int]:
    with suppress(InvalidRequest):  # a base model has no template, and some templates take only one call in a turn
        return processor.render(conversation).ids
    parts = [json.dumps(tool.parameters) for tool in conversation.tools]
    for message in conversation.messages:
        parts += [message.content, *(f"{call.name}({call.arguments})" for call in message.tool_calls)]
    return processor.encode("\n".join(parts), add_special_tokens=True)
