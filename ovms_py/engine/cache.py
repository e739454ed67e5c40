"""The size of the KV cache. A cache that grows on demand forgets a conversation as soon as another one runs."""

from contextlib import suppress
from pathlib import Path

import psutil

from ovms_py.engine import devices
from ovms_py.engine.files import model_shape, weights_size

_CONTEXTS = 4  # full-length conversations that the cache holds, memory allowing
_SHARE_OF_MEMORY = 0.5  # of what is free once the weights are in
_FEWEST_TOKENS = 1024
_USUAL_CONTEXT = 8192
_VALUE_BYTES = {"u4": 0.625, "u8": 1.125, "i8": 1.125, "f32": 4.0}  # scales included; others take 2
_CGROUP = Path("/sys/fs/cgroup")


def cache_tokens(path: Path, device: str, context_length: int | None, precision: str | None) -> int:
    value_bytes = _VALUE_BYTES.get((precision or ("u8" if device == "CPU" else "f16")).lower(), 2.0)
    memory = (devices.free_memory(device) or _free_host_memory()) - weights_size(path)
    affordable = int(memory * _SHARE_OF_MEMORY / (_values_per_token(path) * value_bytes))
    return max(_FEWEST_TOKENS, min(affordable, _CONTEXTS * (context_length or _USUAL_CONTEXT)))


def _values_per_token(path: Path) -> int:
    config = model_shape(path)
    try:
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        return int(2 * config["num_hidden_layers"] * (config.get("num_key_value_heads") or heads) * head_size)
    except (KeyError, TypeError):
        # GGUF, or a layout with other names. This is about right for 8-bit weights with no shared heads.
        return max(1, weights_size(path) // 16384)


def _free_host_memory() -> int:
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not see
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used.get("anon", 0)))
    return free
