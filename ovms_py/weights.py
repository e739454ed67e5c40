"""Where an OpenVINO export keeps its language model."""

from pathlib import Path

TEXT_GRAPH = "openvino_model.xml"
VISION_LANGUAGE_GRAPH = "openvino_language_model.xml"  # it reads embeddings, which graphs beside it make
LANGUAGE_GRAPHS = (TEXT_GRAPH, VISION_LANGUAGE_GRAPH)


def language_graph(folder: Path) -> Path | None:
    return next((folder / name for name in LANGUAGE_GRAPHS if (folder / name).is_file()), None)


def is_vision_export(folder: Path) -> bool:
    return language_graph(folder) == folder / VISION_LANGUAGE_GRAPH
