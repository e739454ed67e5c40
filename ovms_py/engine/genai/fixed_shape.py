"""A copy of a scoring model that takes one text of one length, as an NPU's compiler requires."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openvino

from ovms_py.errors import SetupError
from ovms_py.weights import TEXT_GRAPH


@contextmanager
def fixed_copy(folder: Path, length: int) -> Iterator[Path]:
    """The rerank pipeline reads only folders, and has no setting that fixes a shape."""
    graph = openvino.Core().read_model(folder / TEXT_GRAPH)
    if graph.get_variables():
        raise SetupError(
            f"{folder} is exported as a stateful language model, which an NPU cannot rerank with. "
            "Use a CPU or a GPU, or a reranker that is published for sequence classification."
        )
    graph.reshape({port.any_name: [1, length] for port in graph.inputs})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for file in (*folder.glob("*.json"), *folder.glob("openvino_*tokenizer.*")):
            shutil.copyfile(file, Path(scratch, file.name))
        openvino.save_model(graph, Path(scratch, TEXT_GRAPH), compress_to_fp16=False)
        del graph
        yield Path(scratch)
