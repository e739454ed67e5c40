"""A Python operation beside the graph's output, which shows each step's logits before the sampler reads them.

It is a branch of its own that ends in one unused number. So the engine still finds the last product and computes only
the rows that it samples, and an idle hook adds no tensor as wide as the vocabulary. It is handed the output's own
memory, and what it writes there is what the sampler reads. OpenVINO does not promise that, so it is tried at load.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar
from xml.etree import ElementTree

import numpy
import openvino
import openvino.opset15 as op
from numpy.typing import NDArray

from ovms_py.engine.genai.rewrites import draft_hook, narrow_scales
from ovms_py.engine.genai.rewrites.python_op import OPSET, PythonOp
from ovms_py.engine.genai.rewrites.store import Rewrite
from ovms_py.model_files.folder import ModelFolder

_NAME = "LogitsHook"
_LAYOUT = ("past_lens", "subsequence_begins")  # inputs that the engine adds to the graph for paged attention
_SAME_SHAPE = op.constant(numpy.zeros(1, numpy.float32))


@dataclass(frozen=True)
class Batch:
    """What one step computed, in the engine's own memory. A subsequence is the tokens of one sequence, or beam."""

    logits: NDArray[numpy.float32]  # a row for each token that is sampled or echoed; in some graphs, for every token
    draft_logits: NDArray[numpy.float32]  # a row for each draft token of a widened step
    starts: NDArray[numpy.int32]  # the position of each subsequence's first token
    bounds: NDArray[numpy.int32]  # where each subsequence begins among the step's tokens, and then their number
    ids: NDArray[numpy.int64] | None = None  # of those tokens, unless the graph reads embeddings


class LogitsHook(PythonOp):
    class_type_info = openvino.DiscreteTypeInfo(_NAME, OPSET)
    observers: ClassVar[list[Callable[[Batch], None]]] = []
    adds_draft_hook: ClassVar[bool] = False  # to the graph that is being compiled
    keeps_scales_narrow: ClassVar[bool] = False  # in that graph
    thread: ClassVar[int | None] = None  # that ran it last
    runs: ClassVar[int] = 0  # it comes last in its graph, so a step that does not add to these has failed

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, openvino.Type.f32, openvino.PartialShape([1]))
        if LogitsHook.adds_draft_hook and self.get_input_size() == 1:
            # Behind the graph's result it is copied last, and so can still change what that result is.
            readers = (reader.get_node() for reader in self.input_value(0).get_target_inputs())
            if result := next((node for node in readers if node.get_type_name() == "Result"), None):
                self.set_arguments([result.output(0)])

    def clone_with_new_inputs(self, inputs: list[openvino.Output]) -> openvino.Node:
        if not inputs[0].get_node().get_input_size():  # to learn its shape
            return _SAME_SHAPE
        # The plugin copies the whole graph to compile it, the first chance to reach the engine's own inputs.
        if len(inputs) == 1:
            nodes = _nodes_up_to(last := inputs[0].get_node())
            parameters = (node.output(0) for node in nodes if node.get_type_name() == "Parameter")
            found = {name: parameter for parameter in parameters for name in parameter.names}
            if LogitsHook.keeps_scales_narrow:
                narrow_scales.keep_narrow(nodes)
            if last.get_type_name() == "Result":
                draft_hook.splice(found, last)
                inputs = [last.input_value(0)]
            names = _LAYOUT if "inputs_embeds" in found else (*_LAYOUT, "input_ids")
            inputs = [*inputs, *(found[name] for name in names if name in found)]
        return LogitsHook(inputs)

    def evaluate(self, outputs: Sequence[openvino.Tensor], inputs: Sequence[openvino.Tensor]) -> bool:
        LogitsHook.thread = threading.get_ident()
        LogitsHook.runs += 1
        if LogitsHook.observers and len(inputs) > len(_LAYOUT):
            logits, *others = (tensor.data for tensor in inputs)
            rows = logits.reshape(-1, logits.shape[-1])
            own = len(rows) - draft_hook.added_rows()
            batch = Batch(rows[:own], rows[own:], *(each.ravel() for each in others))
            for observer in LogitsHook.observers:
                observer(batch)
        return True


@contextmanager
def observed_by(observer: Callable[[Batch], None]) -> Iterator[None]:
    """An exception in `observer` would fail the whole step."""
    LogitsHook.observers.append(observer)
    try:
        yield
    finally:
        LogitsHook.observers.pop()


@contextmanager
def compiling(*, with_draft_hook: bool, with_narrow_scales: bool) -> Iterator[list[object]]:
    """Gives the extensions for the pipeline that is made inside it."""
    LogitsHook.adds_draft_hook, LogitsHook.keeps_scales_narrow = with_draft_hook, with_narrow_scales
    try:
        yield [openvino.OpExtension(LogitsHook), openvino.OpExtension(draft_hook.DraftHook)]
    finally:
        LogitsHook.adds_draft_hook = LogitsHook.keeps_scales_narrow = False


def runs_in_callers_thread(properties: Mapping[str, Any]) -> bool:
    """A step holds the GIL, so it would wait for ever on a hook in another thread, as with several streams.

    This tries a graph of the hook alone, through a call that does release the GIL.
    """
    given = op.parameter([1], numpy.float32)
    graph = openvino.Model([op.result(LogitsHook([op.relu(given).output(0)]).output(0))], [given])
    LogitsHook.thread = None
    with suppress(RuntimeError):  # the load itself will name a wrong property
        openvino.Core().compile_model(graph, "CPU", {**properties, "CACHE_DIR": ""})([numpy.zeros(1, numpy.float32)])
    return LogitsHook.thread == threading.get_ident()


def _nodes_up_to(last: openvino.Node) -> list[openvino.Node]:
    found: dict[int, openvino.Node] = {}
    nodes = [last]
    while nodes:
        node = nodes.pop()
        if (identity := node.get_instance_id()) not in found:
            found[identity] = node
            nodes += (value.get_node() for value in node.input_values())
    return list(found.values())


def _hooked(folder: ModelFolder) -> dict[str, bytes]:
    """Edited as XML, since OpenVINO cannot save a graph without writing its weights again."""
    assert folder.graph_file
    net = ElementTree.parse(folder.graph_file).getroot()
    [layers], [edges] = net.findall("layers"), net.findall("edges")
    result = next(layer for layer in layers if layer.get("type") == "Result")  # the engine takes the first
    into_result = next(edge for edge in edges if edge.get("to-layer") == result.get("id"))
    hook, end = (str(max(int(layer.attrib["id"]) for layer in layers) + step) for step in (1, 2))
    port = f'<port id="{{}}" precision="FP32" names="{_NAME}"><dim>1</dim></port>'
    layers.append(layer := ElementTree.Element("layer", id=hook, name=_NAME, type=_NAME, version=OPSET))
    layer.extend([*result.findall("input"), ElementTree.fromstring(f"<output>{port.format(1)}</output>")])
    layers.append(layer := ElementTree.Element("layer", id=end, name=f"{_NAME}/end", type="Result", version="opset1"))
    layer.append(ElementTree.fromstring(f"<input>{port.format(0)}</input>"))
    ElementTree.SubElement(edges, "edge", into_result.attrib | {"to-layer": hook})
    ElementTree.SubElement(edges, "edge", {"from-layer": hook, "from-port": "1", "to-layer": end, "to-port": "0"})
    return {folder.graph_file.name: ElementTree.tostring(net)}


_PURPOSE = "top_logprobs, logit_bias and a prompt's logprobs need it"
REWRITE = Rewrite("logits-hook", 1, _PURPOSE, _hooked, copies_weights=False, optional=True)
