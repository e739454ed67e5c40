"""What a model needs in disk and memory, judged by its config and the sizes of its files, and whether that fits."""

import errno
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ovms_py.errors import SetupError
from ovms_py.memory import host_memory
from ovms_py.repository.export.architectures import brings_exporter

logger = logging.getLogger(__name__)

_BYTES_PER_WEIGHT = {"fp32": 4.0, "fp16": 2.0, "int8": 1.0}
_COARSE_BYTES = 0.65  # four bits, their scales, and the layers that stay in int8
_EXPORTER_BYTES = 600_000_000  # PyTorch, OpenVINO and NNCF themselves


class NoRoom(OSError):
    """Known beforehand, so nothing was written in vain."""


@dataclass(frozen=True)
class Needs:
    download: int
    result: int
    scratch: int = 0  # on disk while it converts
    memory: int = 0  # at the conversion's peak, of which files mapped into memory are much


def conversion_needs(config: dict[str, Any], stored: int, download: int, weight_format: str, copies: int) -> Needs:
    """`stored` is the size of the source's weights, and `copies` says how often they are rewritten for the exporter."""
    width = _stored_width(config)
    weights = stored / width
    loaded = weights * max(width, 2, _BYTES_PER_WEIGHT.get(weight_format, 0))
    result = weights * _BYTES_PER_WEIGHT.get(weight_format, _COARSE_BYTES)
    uncompressed = 0 if weight_format in ("fp32", "fp16") else loaded  # is written first, and then compressed
    memory = _EXPORTER_BYTES + loaded + result + 8 * _embedding_weights(config)  # compressing takes two fp32 copies
    if has_experts(config) and not brings_exporter(config):
        memory += 4 * weights  # optimum widens experts to fp32 to trace them, and they are most of such a model
    if has_experts(config) and width == 1:
        copies += 1  # transformers drops the scales of FP8 experts, so the reference reads a widened copy too
    return Needs(download, int(result), int(copies * loaded + uncompressed), int(memory))


def check_fit(name: str, needs: Needs, folder: Path) -> None:
    """Refuses only what cannot work: a mapped file need not stay in memory, and another machine may do the serving."""
    disk, (available, most) = needs.download + needs.scratch + needs.result, _memory()
    free = f"{in_units(shutil.disk_usage(folder).free)} and {in_units(available)} are free"
    if needs.memory:
        work = f"about {in_units(disk)} of disk and {in_units(needs.memory)} of memory"
        logger.info("%s can be converted, to about %s. That needs %s; %s.", name, in_units(needs.result), work, free)
    else:
        logger.info("%s needs %s of disk, and more than that of memory to run; %s.", name, in_units(needs.result), free)
    require_disk(disk if needs.memory else needs.download, folder)
    if needs.memory and (least := _EXPORTER_BYTES + needs.result) > most:
        raise SetupError(
            f"Converting {name} needs {in_units(least)} of memory at the very least, and there are {in_units(most)}.\n"
            "Try --weight-format int4, convert it on a larger machine, or choose a ready model."
        )
    if needs.memory > available:
        logger.warning("Memory is short for converting %s: it will be slow, and may be killed.", name)
    elif needs.result > most:
        logger.warning("%s is larger than this machine's memory.", name)


def require_disk(size: int, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise NoRoom(errno.ENOSPC, f"{size / 1e9:.1f} GB are needed and {free / 1e9:.1f} GB are free")


def in_units(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def _language_model(config: dict[str, Any]) -> dict[str, Any]:
    return part if isinstance(part := config.get("text_config"), dict) else config


def has_experts(config: dict[str, Any]) -> bool:
    return any(_language_model(config).get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))


def _embedding_weights(config: dict[str, Any]) -> int:
    """The size of the largest matrix."""
    rows, columns = map(_language_model(config).get, ("vocab_size", "hidden_size"))
    return rows * columns if isinstance(rows, int) and isinstance(columns, int) else 0


def _stored_width(config: dict[str, Any]) -> float:
    """Bytes for one weight of the source."""
    if isinstance(quantization := config.get("quantization_config"), dict):
        return 1 if quantization.get("quant_method") == "fp8" or quantization.get("bits") == 8 else _COARSE_BYTES
    parts = (config, _language_model(config))
    named = next((part[key] for part in parts for key in ("dtype", "torch_dtype") if part.get(key)), None)
    return 2 if named in ("bfloat16", "float16") else 4


def _memory() -> tuple[int, int]:
    """What is free now, and the most that a process could get, with swap."""
    memory = host_memory()
    return memory.free, memory.total + psutil.swap_memory().total
