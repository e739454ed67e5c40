"""Where an OpenVINO export keeps its language model, and in what format."""

import glob
import re
from collections import Counter
from contextlib import suppress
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


def gguf_parts(first: Path) -> list[Path]:
    pattern = glob.escape(first.name).replace("-00001-of-", "-*-of-")
    return [first.parent / name for name in glob.glob(pattern, root_dir=first.parent)]  # noqa: PTH207


def weights_size(path: Path) -> int:
    with suppress(OSError):  # a load names what it cannot read
        return sum(
            file.stat().st_size for file in (path.glob("openvino_*model.bin") if path.is_dir() else gguf_parts(path))
        )
    return 0


def weight_format(folder: Path) -> str | None:
    """Of most of the weights, as --weight-format names it."""
    graph = language_graph(folder)
    return _format(graph) if graph else None


def group_sizes(folder: Path) -> set[int]:
    """How many integer weights share a scale. It is empty if each row has one scale."""
    graph = language_graph(folder)
    return set(map(int, _GROUPED.findall(graph.read_bytes()))) if graph else set()


def _format(graph: Path) -> str | None:
    text = graph.read_bytes()
    if compression := _COMPRESSION.search(text):
        return compression[1].decode()
    sizes = Counter[str]()
    for element, size in _CONSTANT.findall(text):
        sizes[element.decode()] += int(size)
    return next((_ELEMENTS.get(element, element) for element, _ in sizes.most_common(1)), None)
