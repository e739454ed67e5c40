"""A Python operation behind the graph's inputs, which lets a step compute more tokens than the engine gave it, or none.

A *widened* step computes draft tokens after the engine's own. A *replayed* step computes nothing, and outputs logits
that an earlier step computed. The engine notices neither, so its sampler and its prefix cache work as ever.

    engine's inputs ─▶ DraftHook ─▶ model ─▶ Concat ─▶ logits
                           └── replayed row ───┘
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy
import openvino
import openvino.opset15 as op
from numpy.typing import NDArray

from ovms_py.engine.genai.rewrites.python_op import OPSET, PythonOp

_INPUTS = ("input_ids", "position_ids", "subsequence_begins", "max_context_len")
_ROWS = "sampled_tokens_indices"  # a graph without this input computes logits for every token
_NO_ROW = numpy.empty(0, numpy.float32)


@dataclass
class StepChange:
    """It applies to a step of one sequence, whose last token is at `position`. It has a draft or a row to replay."""

    position: int
    draft: Sequence[int] = ()
    replayed: NDArray[numpy.float32] | None = None
    is_applied: bool = False


class DraftHook(PythonOp):
    """It has an output for each input, and then the replayed row."""

    class_type_info = openvino.DiscreteTypeInfo("DraftHook", OPSET)
    change: ClassVar[StepChange | None] = None
    is_settled = False  # so that the plugin's call at every step costs nothing

    def validate_and_infer_types(self) -> None:
        if self.is_settled:
            return
        count = self.get_input_size()
        self.set_output_size(count + 1)
        for at in range(count):
            shape = openvino.PartialShape.dynamic(self.get_input_partial_shape(at).rank)
            self.set_output_type(at, self.get_input_element_type(at), shape)
        self.set_output_type(count, openvino.Type.f32, openvino.PartialShape([-1]))

    def clone_with_new_inputs(self, inputs: list[openvino.Output]) -> openvino.Node:
        return DraftHook(inputs) if inputs[0].names else _unconnected(len(inputs))  # to learn its shapes

    def evaluate(self, outputs: Sequence[openvino.Tensor], inputs: Sequence[openvino.Tensor]) -> bool:
        for output, value in zip(outputs, _changed(DraftHook.change, *(each.data for each in inputs)), strict=True):
            output.shape = value.shape
            output.data[...] = value
        return True


@contextmanager
def changed_by(change: StepChange) -> Iterator[None]:
    DraftHook.change = change
    try:
        yield
    finally:
        DraftHook.change = None


def added_rows() -> int:
    """How many rows at the end of this step's logits are those of draft tokens."""
    change = DraftHook.change
    return len(change.draft) if change and change.is_applied else 0


def splice(parameters: Mapping[str, openvino.Output], result: openvino.Node) -> None:
    """Put the hook into a graph that the engine has made ready for paged attention, if that has the usual inputs."""
    logits = result.input_value(0)
    if not (parameters.keys() >= set(_INPUTS) and logits.partial_shape[-1].is_static):
        return
    inputs = [parameters[name] for name in (*_INPUTS, _ROWS) if name in parameters]
    readers = [list(each.get_target_inputs()) for each in inputs]
    attentions = [reader.get_node() for reader in parameters["subsequence_begins"].get_target_inputs()]
    *outputs, replayed = DraftHook(inputs).outputs()
    for output, its_readers in zip(outputs, readers, strict=True):
        for reader in its_readers:
            reader.replace_source_output(output)
    # Given no tokens, attention does not run, and its output keeps the last step's length. A Slice would be slower.
    tokens = op.range(numpy.int64(0), op.squeeze(op.shape_of(outputs[0]), 0), numpy.int64(1), "i32")
    for attention in (node.output(0) for node in attentions if node.get_type_name() == "PagedAttentionExtension"):
        its_readers, cut = list(attention.get_target_inputs()), op.gather(attention, tokens, 0)
        for reader in its_readers:
            reader.replace_source_output(cut.output(0))
    row = op.reshape(replayed, [-1, 1, logits.partial_shape[-1].get_length()], False)
    result.input(0).replace_source_output(op.concat([logits, row], 0).output(0))


def _changed(change: StepChange | None, *inputs: NDArray[Any]) -> Sequence[NDArray[Any]]:
    ids, positions, bounds, context, *rows = inputs
    if not (change and len(bounds) == 2 and positions[-1] == change.position):
        return *inputs, _NO_ROW
    change.is_applied = True
    if change.replayed is not None:
        return ids[:0], positions[:0], bounds * 0, context, *(each[:0] for each in rows), change.replayed
    more = len(change.draft)
    ids, bounds = numpy.append(ids, change.draft), bounds + numpy.array([0, more])
    positions, *rows = (numpy.arange(each[0], each[-1] + more + 1) for each in (positions, *rows))
    return ids, positions, bounds, context + more, *rows, _NO_ROW


@cache
def _unconnected(inputs: int) -> DraftHook:
    shapes: list[list[int]] = [[-1], [-1], [-1], [], [-1]]
    hook = DraftHook([op.parameter(shape, numpy.int64).output(0) for shape in shapes[:inputs]])
    hook.is_settled = True
    return hook
