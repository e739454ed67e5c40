"""What a model keeps in its cache, read from its graph or from the header of its GGUF file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from ovms_py.gguf_metadata import read_metadata
from ovms_py.weights import language_graph

_GGUF_FLOATS, _GGUF_4_BITS = (0, 1), (2, 3, 14, 15)  # file types: F32 and F16; Q4_0, Q4_1, Q4_K_S and Q4_K_M


@dataclass(frozen=True)
class Heads:
    """One layer's keys or values, for one token."""

    count: int
    size: int
    are_keys: bool


@dataclass(frozen=True)
class CacheContents:
    heads: Sequence[Heads] = ()
    state_values: int = 0  # for each sequence, in recurrent layers
    has_4_bit_weights: bool = False
    options: Mapping[str, str] = field(default_factory=dict)  # properties that the graph sets, unless the user does


def cache_contents(path: Path) -> CacheContents:
    graph = language_graph(path)
    return _of_graph(graph) if graph else _of_gguf(path) if path.is_file() else CacheContents()


def _of_graph(file: Path) -> CacheContents:
    graph = ElementTree.parse(file)
    heads, state_values = [], 0
    for variable in graph.iterfind(".//layer[@type='ReadValue']/data"):
        _batch, *sizes = variable.get("variable_shape", "").split(",")
        known = [int(size) for size in sizes if size.isdigit()]
        if len(known) < len(sizes):
            *counts, size = known or [1]
            heads.append(Heads(math.prod(counts), size, are_keys=not variable.get("variable_id", "").endswith("value")))
        elif sizes:
            state_values += math.prod(known)
    types = {data.get("element_type") for data in graph.iterfind(".//layer[@type='Const']/data")}
    options = {option.tag: option.get("value", "") for option in graph.iterfind("rt_info/runtime_options/*")}
    return CacheContents(heads, state_values, not types.isdisjoint(("u4", "i4")), options)


def _of_gguf(file: Path) -> CacheContents:
    """The engine builds its graph from the same keys, and refuses a file that lacks one."""
    metadata = read_metadata(file)

    def number(key: str, default: int = 1) -> int:
        value = metadata.get(f"{metadata.get('general.architecture')}.{key}")
        return value if isinstance(value, int) and value > 0 else default

    queries, file_type = number("attention.head_count"), metadata.get("general.file_type")
    size = number("attention.key_length", number("embedding_length") // queries)
    layer = [Heads(number("attention.head_count_kv", queries), size, are_keys) for are_keys in (True, False)]
    options = {"KV_CACHE_PRECISION": "f16"} if file_type in _GGUF_FLOATS else {}
    return CacheContents(layer * number("block_count"), 0, file_type in _GGUF_4_BITS, options)
