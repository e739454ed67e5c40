"""A language model's stateful graph, run as it was exported: no pipeline, no paging and no prefix cache."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import openvino
from numpy.typing import NDArray

from ovms_py.engine.genai import language_part
from ovms_py.weights import TEXT_GRAPH, is_vision_export

_GENAI_PROPERTIES = {
    "prompt_lookup",
    "ATTENTION_BACKEND",
    "MAX_PROMPT_LEN",
    "MIN_RESPONSE_LEN",
    "CACHE_DIR",
    "MODEL_PROPERTIES",
}


def plugin_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    """For a graph that is compiled outside a pipeline."""
    return {name: value for name, value in properties.items() if name not in _GENAI_PROPERTIES}


class PlainGraph:
    def __init__(self, folder: Path, device: str, properties: Mapping[str, Any]) -> None:
        graph = language_part.for_text(folder) if is_vision_export(folder) else folder / TEXT_GRAPH
        self._model = openvino.Core().compile_model(graph, device, plugin_properties(properties))
        self._request = self._model.create_infer_request()
        self._length = 0

    def reset(self) -> None:
        self._request.reset_state()
        self._length = 0

    def read(self, tokens: Sequence[int], last: int = 1) -> NDArray[numpy.float32]:
        """Go on with `tokens`. Gives the log-probabilities of what follows each of the `last` ones."""
        start, self._length = self._length, self._length + len(tokens)
        values = {
            "input_ids": numpy.array([tokens], numpy.int64),
            "attention_mask": numpy.ones((1, self._length), numpy.int64),
            "position_ids": numpy.arange(start, self._length, dtype=numpy.int64)[None],
            "beam_idx": numpy.zeros(1, numpy.int32),
        }
        inputs = {name: values[name] for port in self._model.inputs for name in port.names & values.keys()}
        logits = self._request.infer(inputs, share_outputs=True)["logits"][0, -last:].astype(numpy.float32)
        logits -= logits.max(-1, keepdims=True)
        logprobs: NDArray[numpy.float32] = logits - numpy.log(numpy.exp(logits).sum(-1, keepdims=True))
        return logprobs
