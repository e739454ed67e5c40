"""The size of the KV cache. A cache that grows on demand forgets a conversation as soon as another one runs."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import psutil

from ovms_py.engine.genai import devices
from ovms_py.engine.genai.model_files import weights_size
from ovms_py.settings import SchedulerSettings
from ovms_py.weights import language_graph

_CONTEXTS = 4  # full-length conversations that the cache holds, memory allowing
_SHARE_OF_MEMORY = 0.5  # of what is free once the weights are in
_FEWEST_TOKENS = 1024
_USUAL_CONTEXT = 8192
_VALUE_BYTES = {"u4": 0.625, "u8": 1.125, "i8": 1.125, "f32": 4.0}  # scales included; others take 2
_STATE_VALUE_BYTES = 4
_SHARE_FOR_STATES = 0.5  # of the cache, at most
_FEWEST_STATES, _IDLE_STATES = 2, 32  # a state that no job is using lets its conversation resume
_GIGABYTE = 2**30
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class CacheSize:
    tokens: int
    states: int | None = None  # a hybrid model keeps a recurrent state for each sequence too


def size_cache(
    path: Path, device: str, context_length: int | None, precision: str | None, scheduler: SchedulerSettings
) -> CacheSize:
    values_per_token, state_values = cache_values(path)
    token_bytes = values_per_token * _VALUE_BYTES.get((precision or ("u8" if device == "CPU" else "f16")).lower(), 2.0)
    if scheduler.cache_size:
        budget, most_tokens = float(scheduler.cache_size * _GIGABYTE), math.inf
    else:
        budget = ((devices.free_memory(device) or _free_host_memory()) - weights_size(path)) * _SHARE_OF_MEMORY
        most_tokens = _CONTEXTS * (context_length or _USUAL_CONTEXT)
    states = None
    if state_bytes := state_values * _STATE_VALUE_BYTES:
        wanted = max(scheduler.max_num_seqs, _IDLE_STATES)
        states = max(_FEWEST_STATES, min(wanted, int(budget * _SHARE_FOR_STATES / state_bytes)))
        budget -= states * state_bytes
    return CacheSize(max(_FEWEST_TOKENS, int(min(budget / token_bytes, most_tokens))), states)


def is_hybrid(path: Path) -> bool:
    """Whether the model has recurrent layers (Mamba, convolutions, linear attention) beside attention."""
    return cache_values(path)[1] > 0


def cache_values(path: Path) -> tuple[int, int]:
    """How many numbers the graph's variables hold for each token, and for each sequence."""
    per_token = per_sequence = 0
    if graph := language_graph(path):
        for variable in ElementTree.parse(graph).iterfind(".//layer[@type='ReadValue']/data"):
            _batch, *sizes = variable.get("variable_shape", "").split(",")
            values = math.prod(int(size) for size in sizes if size.isdigit())
            if not all(map(str.isdigit, sizes)):
                per_token += values
            elif sizes:
                per_sequence += values
    # A GGUF file has no graph. This is about right for 8-bit weights with no shared heads.
    return per_token or max(1, weights_size(path) // 16384), per_sequence


def _free_host_memory() -> int:
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not see
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used.get("anon", 0)))
    return free
