"""The size of the KV cache. A cache that grows on demand forgets a conversation as soon as another one runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ovms_py.engine.genai import devices, tuning
from ovms_py.engine.genai.cache_contents import CacheContents, cache_contents
from ovms_py.engine.genai.cache_layout import Layout, cpu_layout, gpu_layout
from ovms_py.memory import MemoryShare, host_memory
from ovms_py.settings import ModelSettings
from ovms_py.weights import weights_size

_CONTEXTS = 4  # full-length conversations that the cache holds, memory allowing
_FEWEST_TOKENS = 1024
_USUAL_CONTEXT = 8192
_STATE_VALUE_BYTES = 4
_SHARE_FOR_STATES = 0.5  # of the cache, at most
_FEWEST_STATES, _IDLE_STATES = 2, 32  # a state that no job is using lets its conversation resume
_GIGABYTE = 2**30


@dataclass(frozen=True)
class CacheSize:
    blocks: int
    block_tokens: int
    states: int | None = None  # a hybrid model keeps a recurrent state for each sequence too
    total_bytes: int = field(default=0, compare=False)


def size_cache(model: ModelSettings, device: str, context_length: int | None) -> CacheSize:
    gpus, scheduler, contents = _gpus(model, device), model.scheduler, cache_contents(model.path)
    layout = _layout(model, gpus, contents)
    tensors = [layout.block_bytes(heads) for heads in contents.heads]
    if model.draft and not model.draft.scheduler:  # it gets as many blocks
        draft = cache_contents(model.draft.path)
        tensors += map(_layout(model, gpus, draft).block_bytes, draft.heads)
    if scheduler.cache_size:
        budget, most_tokens = float(scheduler.cache_size * _GIGABYTE), math.inf
    else:
        budget = _share_of(model, gpus)
        most_tokens = _CONTEXTS * (context_length or _USUAL_CONTEXT)
    states = None
    if state_bytes := contents.state_values * _STATE_VALUE_BYTES:
        wanted = max(scheduler.max_num_seqs, _IDLE_STATES)
        states = max(_FEWEST_STATES, min(wanted, int(budget * _SHARE_FOR_STATES / state_bytes)))
        budget -= states * state_bytes
    # A model without attention has blocks of no size, so count those as a byte for each token.
    bounds = [budget / (sum(tensors) or layout.block), most_tokens / layout.block]
    bounds += [devices.largest_allocation(gpu) / max(tensors, default=1) for gpu in gpus]
    blocks = max(_FEWEST_TOKENS // layout.block, int(min(bounds)))
    return CacheSize(blocks, layout.block, states, blocks * sum(tensors) + (states or 0) * state_bytes)


def is_hybrid(path: Path) -> bool:
    """Whether the model has recurrent layers (Mamba, convolutions, linear attention) beside attention."""
    return path.is_dir() and cache_contents(path).state_values > 0


def _gpus(model: ModelSettings, device: str) -> list[str]:
    """Those that hold the cache. Each of several gets room for all of it, though it runs only some of the layers."""
    first = devices.first_choice(device)
    if not first.startswith("GPU"):
        return []
    is_split = device.startswith("HETERO") and "MODEL_DISTRIBUTION_POLICY" in model.plugin_config
    return [name for name in devices.members(device) if name.startswith("GPU")] if is_split else [first]


def _layout(model: ModelSettings, gpus: Sequence[str], contents: CacheContents) -> Layout:
    properties = tuning.properties(model, gpus[0] if gpus else "CPU")
    return gpu_layout(contents, properties, model.scheduler) if gpus else cpu_layout(contents, properties)


def _share_of(model: ModelSettings, gpus: Sequence[str]) -> float:
    """Several GPUs share the weights in proportion to their memory. An integrated one draws on the machine's."""
    memory, weights = model.memory or MemoryShare(host_memory().free), sum(map(weights_size, model.paths))
    if model.draft and model.draft.scheduler:
        weights += int(model.draft.scheduler.cache_size * _GIGABYTE)
    sizes = {gpu: devices.gpu_memory(gpu) for gpu in gpus}
    shares = [memory.cache_bytes(weights * size / sum(sizes.values()), size) for size in sizes.values()]
    return min(shares if gpus and all(map(devices.is_discrete, gpus)) else [*shares, memory.cache_bytes(weights)])
