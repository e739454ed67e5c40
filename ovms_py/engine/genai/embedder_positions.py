"""An embedder whose graph takes `position_ids`, as Llama's and Mistral's do. The engine leaves that input unset."""

from pathlib import Path

import numpy
import openvino
import openvino.opset15 as op

from ovms_py.engine.genai.rewritten import Recipe, RewrittenCopy
from ovms_py.settings import ModelSettings
from ovms_py.weights import TEXT_GRAPH


def servable(model: ModelSettings) -> Path:
    """The model itself, or a copy that counts its own positions."""
    if not any("position_ids" in port.names for port in openvino.Core().read_model(model.path / TEXT_GRAPH).inputs):
        return model.path
    return RewrittenCopy(model.path, Recipe("positions", 1, _counting), model.plugin_config.get("CACHE_DIR")).required()


def _counting(folder: Path) -> dict[str, openvino.Model]:
    graph = openvino.Core().read_model(folder / TEXT_GRAPH)
    positions = graph.input("position_ids")
    ones = op.broadcast(numpy.int64(1), op.shape_of(graph.input("input_ids")))
    for reader in positions.get_target_inputs():
        reader.replace_source_output(op.cum_sum(ones, 1, exclusive=True).output(0))
    graph.remove_parameter(positions.get_node())
    return {TEXT_GRAPH: graph}
