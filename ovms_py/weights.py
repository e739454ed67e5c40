"""Where an OpenVINO export keeps its language model, and in what format."""

import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

TEXT_GRAPH = "openvino_model.xml"
VISION_LANGUAGE_GRAPH = "openvino_language_model.xml"  # it reads embeddings, which graphs beside it make
LANGUAGE_GRAPHS = (TEXT_GRAPH, VISION_LANGUAGE_GRAPH)

_COMPRESSION = re.compile(rb'<weight_compression>.*?<mode value="([a-z0-9]+)', re.DOTALL)
_CONSTANT = re.compile(rb'<data element_type="(\w+)" shape="[^"]*" offset="\d+" size="(\d+)"')
_GROUPED = re.compile(rb'<data element_type="[iu][48]" shape="(?:\d+, ){2,}(\d\d+)"')
_ELEMENTS = {"f32": "fp32", "f16": "fp16", "i8": "int8", "u8": "int8", "i4": "int4", "u4": "int4"}


def language_graph(folder: Path) -> Path | None:
    return next((folder / name for name in LANGUAGE_GRAPHS if (folder / name).is_file()), None)


def is_vision_export(folder: Path) -> bool:
    return language_graph(folder) == folder / VISION_LANGUAGE_GRAPH


def weight_format(folder: Path) -> str | None:
    """Of most of the weights, as --weight-format names it."""
    graph = language_graph(folder)
    return _format(graph, graph.stat().st_mtime_ns) if graph else None


def group_sizes(folder: Path) -> set[int]:
    """How many integer weights share a scale. It is empty if each row has one scale."""
    graph = language_graph(folder)
    return set(map(int, _GROUPED.findall(graph.read_bytes()))) if graph else set()


@lru_cache
def _format(graph: Path, written: int) -> str | None:
    text = graph.read_bytes()
    if compression := _COMPRESSION.search(text):
        return compression[1].decode()
    sizes = Counter[str]()
    for element, size in _CONSTANT.findall(text):
        sizes[element.decode()] += int(size)
    return next((_ELEMENTS.get(element, element) for element, _ in sizes.most_common(1)), None)
