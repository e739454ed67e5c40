"""The stage that rounds 4-bit weights again, knowing what each layer reads. The graph keeps its shape and speed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import openvino
import torch

from ovms_py.model_files.layout import language_graph
from ovms_py.model_files.provenance import Check
from ovms_py.repository.export import calibration_texts, four_bits, source_model
from ovms_py.repository.export.conversion import CALIBRATION, Conversion
from ovms_py.repository.export.four_bits import Matrix
from ovms_py.repository.export.rounding import Inputs, whole_numbers
from ovms_py.repository.needs import has_experts


class _Rounding(source_model.ProductsInFloat32):
    """Rounds each matrix as the source model comes to it, so that later layers read what they will in service."""

    def __init__(self, matrices: Iterable[Matrix], is_text: torch.Tensor) -> None:
        super().__init__()
        self.waiting, self._is_text = list(matrices), is_text
        self._last: tuple[torch.Tensor, Inputs] | None = None

    def linear(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if inputs.shape[:-1] != self._is_text.shape:
            return super().linear(inputs, weight, bias)
        samples, weight = inputs[self._is_text], weight.to(torch.float32, copy=True)
        for matrix, rows in self._rounded_from(weight):
            grid = matrix.grid(matrix.rows)
            whole = whole_numbers(rows, grid, self._inputs(samples))
            matrix.replace(whole)
            self.waiting.remove(matrix)
            rows.copy_(grid.weights(whole))
        product = inputs.new_zeros(*self._is_text.shape, len(weight))
        product[self._is_text] = super().linear(samples, weight, bias)
        return product

    def _rounded_from(self, weight: torch.Tensor) -> Iterator[tuple[Matrix, torch.Tensor]]:
        start = 0
        for matrix in list(self.waiting):
            rows = weight[start : start + matrix.rows]
            if rows.shape == (matrix.rows, matrix.columns) and matrix.was_rounded_from(rows):
                yield matrix, rows
                start += matrix.rows

    def _inputs(self, samples: torch.Tensor) -> Inputs:
        """Queries, keys and values read the same."""
        if not (self._last and self._last[0].equal(samples)):
            self._last = samples, Inputs(samples)
        return self._last[1]


def run(conversion: Conversion) -> None:
    conversion.leave(CALIBRATION, calibrate(conversion))


def calibrate(conversion: Conversion) -> Check:
    path = language_graph(conversion.output)
    assert path
    graph = openvino.Core().read_model(path)
    matrices = list(four_bits.matrices(graph))
    model, _ = source_model.load(replace(conversion, base=None, adapter=None))  # any adapter is merged into the source
    if obstacle := _obstacle(model):
        return Check(CALIBRATION, "not run", obstacle)

    texts = calibration_texts.token_ids(conversion.output)
    ids, is_text = _padded(texts)
    with _Rounding(matrices, is_text) as rounding:
        model(input_ids=ids, use_cache=False, logits_to_keep=1)
    if not (rounded := len(matrices) - len(rounding.waiting)):
        return Check(CALIBRATION, "not run", "no 4-bit matrix of the export is one of the source's")

    openvino.save_model(graph, conversion.calibrated / path.name, compress_to_fp16=False)
    return Check(CALIBRATION, "passed", f"{rounded} of {len(matrices)} matrices, on {int(is_text.sum())} tokens")


def _obstacle(model: Any) -> str | None:
    if has_experts(model.config.to_dict()):
        return "each of its experts would read too few tokens"
    if any("Mamba" in type(layer).__name__ for layer in model.modules()):
        return "on a CPU, transformers needs too much memory for Mamba layers"
    return None


def _padded(texts: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """On the right, where no token of a text attends to the padding."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True, padding_value=-1)
    return ids.clamp(min=0), ids >= 0
