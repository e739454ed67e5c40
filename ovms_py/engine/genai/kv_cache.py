"""The size of the KV cache: the most that it may take. `batching/growth.py` decides how much of that it takes now."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import openvino

from ovms_py.engine.genai import devices
from ovms_py.engine.protocol import Load
from ovms_py.memory import GIGABYTE
from ovms_py.model_files.graph_facts import GraphFacts, Heads
from ovms_py.settings import SchedulerSettings

CPU_BLOCK, _GPU_BLOCK, _XATTENTION_BLOCK = 32, 16, 256  # in tokens

_CONTEXTS = 4  # full-length conversations that the cache holds, memory allowing
_FEWEST_TOKENS = 1024
_USUAL_CONTEXT = 8192
_STATE_VALUE_BYTES = 4
_SHARE_FOR_STATES = 0.5  # of the cache, at most
_FEWEST_STATES, _IDLE_STATES = 2, 32  # a state that no job is using lets its conversation resume
_BITS = {"u3": 3, "u4": 4, "i4": 4, "u8": 8, "i8": 8, "f32": 32}  # the others have 16


@dataclass(frozen=True)
class KvCache:
    blocks: int
    block_tokens: int
    states: int | None  # a hybrid model keeps a recurrent state for each sequence too
    total_bytes: int
    bound: str  # why it is no larger
    has_narrow_values: bool  # of less than a byte
    grows: bool = False


def size_for(load: Load, scheduler: SchedulerSettings, device: str, *, with_draft: bool) -> KvCache:
    gpus, graph, draft = _gpus(load, device), load.folder.graph, load.settings.draft if with_draft else None
    properties = load.settings.properties_for(gpus[0] if gpus else "CPU")

    def layout_of(graph: GraphFacts) -> _Layout:
        return _gpu_layout(graph, properties, scheduler) if gpus else _cpu_layout(graph, properties)

    layout = layout_of(graph)
    tensors, beside = [layout.block_bytes(heads) for heads in graph.heads], float(load.folder.weights_bytes)
    if draft and load.draft:
        beside += load.draft.weights_bytes + (draft.scheduler.cache_size * GIGABYTE if draft.scheduler else 0)
        if not draft.scheduler:  # it gets as many blocks
            tensors += map(layout_of(load.draft.graph).block_bytes, load.draft.graph.heads)
    budget = scheduler.cache_size * GIGABYTE or _share_of_memory(load, beside, gpus)
    states = None
    if state_bytes := graph.state_values * _STATE_VALUE_BYTES:
        wanted = max(scheduler.max_num_seqs, _IDLE_STATES)
        states = max(_FEWEST_STATES, min(wanted, int(budget * _SHARE_FOR_STATES / state_bytes)))
        budget -= states * state_bytes
    # A model without attention has blocks of no size, so count those as a byte for each token.
    fitting = budget / (sum(tensors) or layout.block)
    bounds = {"--cache_size sets it" if scheduler.cache_size else "that is its share of the memory": fitting}
    if not scheduler.cache_size:
        bounds[f"that is {_CONTEXTS} contexts"] = _CONTEXTS * (load.context_length or _USUAL_CONTEXT) / layout.block
    for gpu in gpus:
        bounds[f"{gpu} allows no larger allocation"] = devices.largest_allocation(gpu) / max(tensors, default=1)
    bound = min(bounds, key=bounds.__getitem__)
    blocks = max(_FEWEST_TOKENS // layout.block, int(bounds[bound]))
    total_bytes = blocks * sum(tensors) + (states or 0) * state_bytes
    return KvCache(blocks, layout.block, states, total_bytes, bound, min(layout.key_bits, layout.value_bits) < 8)


def _gpus(load: Load, device: str) -> list[str]:
    """Those that hold the cache. Each of several gets room for all of it, though it runs only some of the layers."""
    first = devices.first_choice(device)
    if not first.startswith("GPU"):
        return []
    is_split = device.startswith("HETERO") and "MODEL_DISTRIBUTION_POLICY" in load.settings.plugin_config
    return [name for name in devices.members(device) if name.startswith("GPU")] if is_split else [first]


def _share_of_memory(load: Load, weights: float, gpus: Sequence[str]) -> float:
    """Several GPUs share the weights in proportion to their memory. An integrated one draws on the machine's."""
    sizes = [devices.gpu_memory(gpu) for gpu in gpus]
    shares = [load.memory.cache_bytes(weights * size / sum(sizes), size) for size in sizes]
    return min(shares if gpus and all(map(devices.is_discrete, gpus)) else [*shares, load.memory.cache_bytes(weights)])


@dataclass(frozen=True)
class _Layout:
    """How the CPU and GPU plugins of OpenVINO 2026.4 lay out a block.

    Each layer has a tensor for keys and one for values. Below 16 bits, every group of numbers has a scale and a zero
    point: for keys a group is one channel of several tokens, and for values one token's head.
    """

    block: int  # tokens
    key_bits: int
    value_bits: int
    scale_bytes: int  # a scale and its zero point
    key_tokens: int | None  # in a group of keys; None if keys are grouped like values
    row_alignment: int = 1  # in bytes

    def block_bytes(self, heads: Heads) -> int:
        """What one block takes of one tensor."""
        bits = self.key_bits if heads.are_keys else self.value_bits
        row = heads.size * bits / 8
        if bits < 16 and heads.are_keys and self.key_tokens:
            row += heads.size * self.scale_bytes / self.key_tokens
        elif bits < 16:
            row = math.ceil(row / self.row_alignment) * self.row_alignment + self.scale_bytes
        return math.ceil(row * heads.count * self.block)


def _cpu_layout(graph: GraphFacts, properties: Mapping[str, Any]) -> _Layout:
    def bits(part: str) -> int:
        keys = f"{part}_CACHE_PRECISION", "KV_CACHE_PRECISION"
        named = (given[key] for given in (properties, graph.runtime_options) for key in keys if key in given)
        if properties.get("EXECUTION_MODE_HINT") == "ACCURACY":
            return 32
        # The plugin's default is u8 on x86, and f16 on Arm.
        return _bits(next(named, None) or openvino.Core().get_property("CPU", keys[0]).to_string())

    key_tokens = None if _groups_keys_by_token(properties) else CPU_BLOCK
    return _Layout(CPU_BLOCK, bits("KEY"), bits("VALUE"), scale_bytes=8, key_tokens=key_tokens)


def _gpu_layout(graph: GraphFacts, properties: Mapping[str, Any], scheduler: SchedulerSettings) -> _Layout:
    has_xattention = (scheduler.sparse_attention_config or {}).get("mode") == "XATTENTION"
    by_token = _groups_keys_by_token(properties) or (scheduler.cache_eviction_config or {}).get("apply_rotation")
    # With XAttention, 8 bits are the safe guess.
    default = "u4" if graph.has_4_bit_weights and not (by_token or has_xattention) else "i8"
    bits = _bits({**graph.runtime_options, **properties}.get("KV_CACHE_PRECISION", default))
    is_f32 = properties.get("INFERENCE_PRECISION_HINT") == "f32" or properties.get("EXECUTION_MODE_HINT") == "ACCURACY"
    return _Layout(
        _XATTENTION_BLOCK if has_xattention else _GPU_BLOCK,
        bits,
        bits,
        scale_bytes=8 if is_f32 else 4,
        key_tokens=None if by_token else _GPU_BLOCK,
        row_alignment=16,
    )


def _bits(precision: object) -> int:
    return _BITS.get(str(precision).lower(), 16)


def _groups_keys_by_token(properties: Mapping[str, Any]) -> bool:
    return properties.get("KEY_CACHE_QUANT_MODE") == "BY_TOKEN"
