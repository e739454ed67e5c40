"""What a model needs in disk and memory, judged by its config and the sizes of its files, and whether that fits."""

import errno
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ovms_py.errors import SetupError
from ovms_py.memory import host_memory
from ovms_py.model_files.folder import ModelFolder
from ovms_py.progress import human_size
from ovms_py.repository.export.architectures import has_experts, has_own_exporter

logger = logging.getLogger(__name__)

_BYTES_PER_WEIGHT = {"fp32": 4.0, "fp16": 2.0, "int8": 1.0}
_FOUR_BIT_BYTES = 0.65  # four bits, their scales, and the layers that stay in int8
_EXPORTER_BYTES = 600_000_000  # PyTorch, OpenVINO and NNCF themselves


class NoRoom(OSError):
    """Raised before anything is written, so the downloads so far are worth keeping."""


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    download: int
    result: int
    scratch: int = 0  # on disk while it converts
    memory: int = 0  # at the peak, much of it mapped files. For granite-4.0-350m both this and the real one are 2.5 GB


def conversion_needs(source: ModelFolder, stored: int, download: int, weight_format: str, copies: int) -> Needs:
    """`stored` is the size of the source's weights, and `copies` says how often they are rewritten for the exporter."""
    width = _stored_width(source)
    weights = stored / width
    loaded = weights * max(width, 2, _BYTES_PER_WEIGHT.get(weight_format, 0))
    result = weights * _BYTES_PER_WEIGHT.get(weight_format, _FOUR_BIT_BYTES)
    uncompressed = 0 if weight_format in ("fp32", "fp16") else loaded  # is written first, and then compressed
    memory = _EXPORTER_BYTES + loaded + result + 8 * _embedding_weights(source)  # compressing takes two fp32 copies
    if has_experts(source.text_config) and not has_own_exporter(source.config):
        memory += 4 * weights  # optimum widens experts to fp32 to trace them, and they are most of such a model
    if has_experts(source.text_config) and width == 1:
        copies += 1  # transformers drops the scales of FP8 experts, so the reference reads a widened copy too
    return Needs(download, int(result), int(copies * loaded + uncompressed), int(memory))


def check_fit(name: str, needs: Needs, folder: Path) -> None:
    """Refuses only what cannot work: a mapped file need not stay in memory, and another machine may do the serving."""
    disk, (available, most) = needs.download + needs.scratch + needs.result, _memory()
    free = f"{human_size(shutil.disk_usage(folder).free)} and {human_size(available)} are free"
    if needs.memory:
        work = f"about {human_size(disk)} of disk and {human_size(needs.memory)} of memory"
        logger.info("%s can be converted, to about %s. That needs %s; %s.", name, human_size(needs.result), work, free)
    else:
        logger.info(
            "%s needs %s of disk, and more than that of memory to run; %s.", name, human_size(needs.result), free
        )
    require_disk(disk if needs.memory else needs.download, folder)
    if needs.memory and (least := _EXPORTER_BYTES + needs.result) > most:
        raise SetupError(
            f"Converting {name} needs {human_size(least)} of memory at the very least, and there are "
            f"{human_size(most)}.\nTry --weight-format int4, convert it on a larger machine, or choose a ready model."
        )
    if needs.memory > available:
        logger.warning("Memory is short for converting %s: it will be slow, and may be killed.", name)
    elif needs.result > most:
        logger.warning("%s is larger than this machine's memory.", name)


def require_disk(size: int, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise NoRoom(errno.ENOSPC, f"{human_size(size)} are needed and {human_size(free)} are free")


def _embedding_weights(source: ModelFolder) -> int:
    """The size of the largest matrix."""
    rows, columns = map(source.text_config.get, ("vocab_size", "hidden_size"))
    return rows * columns if isinstance(rows, int) and isinstance(columns, int) else 0


def _stored_width(source: ModelFolder) -> float:
    """Bytes for one weight of the source."""
    if isinstance(quantization := source.config.get("quantization_config"), dict):
        return 1 if quantization.get("quant_method") == "fp8" or quantization.get("bits") == 8 else _FOUR_BIT_BYTES
    parts = (source.config, source.text_config)
    named = next((part[key] for part in parts for key in ("dtype", "torch_dtype") if part.get(key)), None)
    return 2 if named in ("bfloat16", "float16") else 4


def _memory() -> tuple[int, int]:
    """What is free now, and the most that a process could get, with swap."""
    memory, swap = host_memory(), 0
    with suppress(RuntimeError, OSError):  # Windows' performance counters may be off
        swap = psutil.swap_memory().total
    return memory.free, memory.total + swap
