"""Name a missing or truncated model file, which OpenVINO would report vaguely or crash on."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ovms_py.errors import SetupError
from ovms_py.gguf_metadata import check_gguf
from ovms_py.text_files import read_json
from ovms_py.weights import is_vision_export, language_graph

_REMEDY = "Pull the model again with --overwrite_models, or export it anew."


def check_model_files(path: Path, *, needs_detokenizer: bool) -> None:
    if not path.exists():
        raise SetupError(f"{path} does not exist.")
    if path.is_dir():
        models = ["language_model", "text_embeddings_model"] if is_vision_export(path) else ["model"]
        for part in (*models, "tokenizer", *(["detokenizer"] if needs_detokenizer else [])):
            _check_pair(path / f"openvino_{part}.xml", path / f"openvino_{part}.bin")
    else:
        check_gguf(path)


def model_shape(path: Path) -> dict[str, Any]:
    """The language model's part of config.json. It is empty for a GGUF file, or if there is none to read."""
    try:
        config = read_json(path / "config.json")
    except SetupError:
        return {}
    return dict(config.get("text_config") or config)


def ignores_positions(path: Path) -> bool:
    """Whether a graph with rotary positions takes `position_ids`, and then works them out for itself."""
    if (graph := language_graph(path)) is None:
        return False
    tree = ElementTree.parse(graph)
    positions = tree.find("layers/layer[@type='Parameter'][@name='position_ids']")
    if positions is None or tree.find("layers/layer[@type='Sin']") is None:
        return False
    return tree.find(f"edges/edge[@from-layer='{int(positions.attrib['id'])}']") is None


def _check_pair(graph: Path, weights: Path) -> None:
    for file in (graph, weights):
        if not file.is_file():
            raise SetupError(f"{file} is missing. {_REMEDY}")
    try:
        constants = ElementTree.parse(graph).iterfind(".//layer/data[@offset][@size]")
    except ElementTree.ParseError as error:
        raise SetupError(f"{graph} is truncated or damaged ({error}). {_REMEDY}") from None
    needed = max((int(data.get("offset", 0)) + int(data.get("size", 0)) for data in constants), default=0)
    if (size := weights.stat().st_size) < needed:
        raise SetupError(f"{weights} is truncated: it has {size} of {needed} bytes. {_REMEDY}")
    if size > needed:
        raise SetupError(f"{weights} does not belong to {graph.name}: it has {size} bytes, not {needed}. {_REMEDY}")
