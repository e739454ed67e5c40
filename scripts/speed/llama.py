"""Starts llama.cpp, the peer, with the same weights and room for the work at hand."""

import math
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from scripts.speed.engines import Launch, Prompts
from scripts.speed.kernels import ggml_features
from scripts.speed.workloads import Batch
from scripts.support.command import ScriptError
from scripts.support.launcher import serve
from scripts.support.processes import free_port
from scripts.support.tested_models import REPOSITORY, TESTED

# The weights are read in, lest they be paged out during the others' turns.
# The slots keep every conversation, so saving them to its second cache would only cost it seconds a request.
FLAGS = "--no-kv-unified --load-mode none --cache-ram 0"
_SLOT_STEP = 1024  # tokens


def launch(program: Path, weights: Path, more_flags: str, batches: Sequence[Batch], prompts: Prompts) -> Launch:
    """With a slot for each conversation and no more, since all of its cache counts as its memory."""
    asks = [ask for batch in batches for ask in batch.asks]
    slots = 1 + max(ask.conversation for ask in asks)
    tokens = _SLOT_STEP * math.ceil(max(prompts.length(ask) + ask.max_tokens + 1 for ask in asks) / _SLOT_STEP)
    flags = ["--model", weights, "--host", "127.0.0.1", "--parallel", slots, "--ctx-size", slots * tokens]
    flags += shlex.split(f"{FLAGS} {more_flags}")
    return partial(serve, *flags, command=[program], port_flag="--port", ready="/health")


def features(program: Path) -> list[str]:
    """What its CPU kernels were built with, such as AVX2. It logs them before it finds that it has no model."""
    with tempfile.TemporaryDirectory() as empty:
        flags = ["--verbose", "--model", str(Path(empty, "none.gguf")), "--host", "127.0.0.1", "--port"]
        try:
            done = subprocess.run([program, *flags, str(free_port())], capture_output=True, timeout=60)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ScriptError(f"Cannot run {program}: {error}") from error
    return ggml_features(program, (done.stdout + done.stderr).decode(errors="replace"))


def gguf(model: str, bits: int, program: Path) -> Path:
    """Q4_0 is made by llama.cpp's own tool, which chooses the layers that get more bits."""
    name = TESTED.get(model, model)
    if not name.startswith("HuggingFaceTB/SmolLM2-"):
        raise ScriptError(f"Give --gguf: a file with the weights of {model}, at the same width.")
    from scripts.support.smollm_to_gguf import convert

    target = REPOSITORY / f"{name}-Q{bits}_0.gguf"
    if target.exists():
        return target
    if bits == 8:
        return convert(name, target)
    if not (quantizer := program.with_stem("llama-quantize")).exists():
        raise ScriptError(f"Build {quantizer} too, or give --gguf.")
    with tempfile.TemporaryDirectory(dir=REPOSITORY) as folder:
        wide, narrow = convert(name, Path(folder, "wide.gguf"), "F16"), Path(folder, "narrow.gguf")
        subprocess.run([quantizer, wide, narrow, "Q4_0"], check=True)
        return narrow.replace(target)
