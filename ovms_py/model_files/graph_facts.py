"""What a model's graph says of it, read from OpenVINO's XML or a GGUF header without loading any weights."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from ovms_py.model_files.gguf import Header

_ELEMENTS = {"f32": "fp32", "f16": "fp16", "i8": "int8", "u8": "int8", "i4": "int4", "u4": "int4"}
_SMALLEST_GROUP = 10
# By general.file_type.
_GGUF_TYPES = {0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S"}
_GGUF_TYPES |= {12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K"}
_GGUF_TYPES |= {19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL"}
_GGUF_TYPES |= {26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0"}
_GGUF_TYPES |= {37: "TQ2_0", 38: "MXFP4", 39: "NVFP4"}


@dataclass(frozen=True)
class Heads:
    """One layer's keys or values, for one token."""

    count: int
    size: int
    are_keys: bool


@dataclass(frozen=True)
class GraphFacts:
    heads: Sequence[Heads] = ()  # what it keeps in the KV cache
    state_values: int = 0  # for each sequence, in recurrent layers
    precision: str | None = None  # of most weights: as --weight-format names it, or as GGUF does
    has_4_bit_weights: bool = False
    group_sizes: frozenset[int] = frozenset()  # how many integer weights share a scale, unless a whole row does
    weights_bytes: int = 0  # the size that the .bin file beside the XML must have
    runtime_options: Mapping[str, str] = field(default_factory=dict)  # properties that apply unless the user sets them
    model_info: Mapping[str, str] = field(default_factory=dict)  # a config file, as OVMS's export script records it
    ignores_positions: bool = False  # it has rotary positions, and does not take them from `position_ids`
    has_fused_attention: bool = True  # which is what batching replaces with paged attention

    @property
    def is_hybrid(self) -> bool:
        """Whether it has recurrent layers (Mamba, convolutions, linear attention) beside attention."""
        return self.state_values > 0


def of_xml(file: Path) -> GraphFacts:
    """Raises ElementTree.ParseError and OSError."""
    graph = ElementTree.parse(file).getroot()
    heads, state_values = _cached_values(graph)
    constants = [data.attrib for data in graph.iterfind(".//layer/data[@offset][@size]")]
    sizes, groups = Counter[str](), set()
    for constant in constants:
        element, shape = constant.get("element_type", ""), constant.get("shape", "").split(",")
        sizes[element] += int(constant["size"])
        if _ELEMENTS.get(element, "").startswith("int") and len(shape) > 2 and int(shape[-1]) >= _SMALLEST_GROUP:
            groups.add(int(shape[-1]))
    compression = graph.find("rt_info//weight_compression/mode")
    commonest = next((_ELEMENTS.get(element, element) for element, _ in sizes.most_common(1)), None)
    return GraphFacts(
        heads,
        state_values,
        precision=commonest if compression is None else compression.get("value", "").partition("_")[0],
        has_4_bit_weights=not sizes.keys().isdisjoint(("u4", "i4")),
        group_sizes=frozenset(groups),
        weights_bytes=max((int(constant["offset"]) + int(constant["size"]) for constant in constants), default=0),
        runtime_options={option.tag: option.get("value", "") for option in graph.iterfind("rt_info/runtime_options/*")},
        model_info={note.tag: note.attrib["value"] for note in graph.iterfind("rt_info/model_info/*[@value]")},
        ignores_positions=_ignores_positions(graph, is_hybrid=state_values > 0),
        has_fused_attention=graph.find("layers/layer[@type='ScaledDotProductAttention']") is not None,
    )


def of_gguf(parts: Sequence[Header]) -> GraphFacts:
    """Exact for a file that the engine reads itself. Any other gets its facts from its conversion, once it has one."""
    settings, tensors = parts[0].settings, {name: it for part in parts for name, it in part.tensors.items()}
    convolutions = [it for name, it in tensors.items() if name.endswith(("shortconv.conv.weight", "ssm_conv1d.weight"))]

    def number(key: str, default: int = 1) -> int:
        value = settings.get(key)
        if isinstance(value, list):  # one for each layer
            value = max((each for each in value if isinstance(each, int)), default=0)
        return value if isinstance(value, int) and 0 < value < 2**20 else default

    queries, precision = number("attention.head_count"), None
    if isinstance(file_type := settings.get("general.file_type"), int):
        precision = _GGUF_TYPES.get(file_type)
    size = number("attention.key_length", number("embedding_length") // queries)
    layer = [Heads(number("attention.head_count_kv", queries), size, are_keys) for are_keys in (True, False)]
    return GraphFacts(
        layer * (number("block_count") - len(convolutions)),
        state_values=sum(
            math.prod(it.shape) + number("ssm.inner_size", 0) * number("ssm.state_size") for it in convolutions
        ),
        precision=precision,
        has_4_bit_weights=(precision or "").startswith("Q4"),
        runtime_options={"KV_CACHE_PRECISION": "f16"} if precision in ("F32", "F16") else {},
    )


def _cached_values(graph: ElementTree.Element) -> tuple[list[Heads], int]:
    """A variable that grows with the tokens is a layer's keys or values. One of a fixed size is a recurrent state."""
    heads, state_values = [], 0
    for variable in graph.iterfind(".//layer[@type='ReadValue']/data"):
        _batch, *sizes = variable.get("variable_shape", "").split(",")
        known = [int(size) for size in sizes if size.isdigit()]
        if len(known) < len(sizes):
            *counts, size = known or [1]
            heads.append(Heads(math.prod(counts), size, are_keys=not variable.get("variable_id", "").endswith("value")))
        elif sizes:
            state_values += math.prod(known)
    return heads, state_values


def _ignores_positions(graph: ElementTree.Element, *, is_hybrid: bool) -> bool:
    if graph.find("layers/layer[@type='Sin']") is None:
        return False
    positions = graph.find("layers/layer[@type='Parameter'][@name='position_ids']")
    if positions is None:  # the engine adds that input to the older architectures that lack it
        return is_hybrid
    return graph.find(f"edges/edge[@from-layer='{int(positions.attrib['id'])}']") is None
