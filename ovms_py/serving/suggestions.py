"""Models to start with, and which of them suit this machine."""

from dataclasses import dataclass
from functools import cache

from ovms_py.engine.process import run_in_subprocess
from ovms_py.memory import host_memory

_GB = 10**9
_USABLE_SHARE = 0.8  # of the machine's memory. What is free just now says little of the next hour
_GPU_ROOM = 1.5  # times the weights, for them and a KV cache


@dataclass(frozen=True)
class Suggestion:
    name: str
    about: str
    download_bytes: float
    size_bytes: float  # as it is stored
    memory_bytes: float  # a guide, which includes any conversion
    score: str | None = None  # held-out BFCL cases that it got right with default flags, from docs/performance.md
    needs: str | None = None  # the kind of device that it is meant for

    @property
    def is_ready_made(self) -> bool:
        return self.download_bytes == self.size_bytes

    @property
    def flags(self) -> tuple[str, ...]:
        """An NPU is never chosen unasked."""
        return ("--target_device", "NPU") if self.needs == "NPU" else ()


KNOWN = (
    Suggestion("ibm-granite/granite-4.0-350m", "calls tools", 0.7 * _GB, 0.4 * _GB, 3 * _GB, "252 of 400"),
    Suggestion("HuggingFaceTB/SmolLM2-1.7B-Instruct", "calls tools", 3.4 * _GB, 1.7 * _GB, 6 * _GB, "70 of 100"),
    Suggestion("HuggingFaceTB/SmolLM3-3B", "reasons", 6.2 * _GB, 3.1 * _GB, 12 * _GB, "13 of 24"),
    Suggestion("HuggingFaceTB/SmolVLM-256M-Instruct", "reads images", 0.5 * _GB, 0.3 * _GB, 3 * _GB),
    Suggestion("OpenVINO/Qwen3-0.6B-int4-ov", "reasons", 0.4 * _GB, 0.4 * _GB, 1.5 * _GB),
    Suggestion("OpenVINO/Qwen3-4B-int4-ov", "reasons", 2.3 * _GB, 2.3 * _GB, 6 * _GB),
    Suggestion("OpenVINO/Qwen3-8B-int4-ov", "reasons", 5 * _GB, 5 * _GB, 12 * _GB, needs="GPU"),
    Suggestion("OpenVINO/Qwen3-8B-int4-cw-ov", "for the NPU", 5 * _GB, 5 * _GB, 12 * _GB, needs="NPU"),
)


@dataclass(frozen=True)
class Machine:
    memory_bytes: int
    devices: tuple[str, ...] = ("CPU",)
    gpu_bytes: int = 0  # of its discrete GPU

    def suits(self, model: Suggestion) -> bool:
        if model.needs and not any(device.startswith(model.needs) for device in self.devices):
            return False
        fits_gpu = model.is_ready_made and not model.flags and model.size_bytes * _GPU_ROOM <= self.gpu_bytes
        return fits_gpu or model.memory_bytes <= self.memory_bytes * _USABLE_SHARE


@cache
def this_machine() -> Machine:
    """Blocks. Another process looks at the devices, so that this one holds neither OpenVINO nor their drivers."""
    return run_in_subprocess(_look)


def suggestions(machine: Machine | None = None) -> list[Suggestion]:
    """Without a machine it blocks, as `this_machine` does."""
    return list(filter((machine or this_machine()).suits, KNOWN))


def _look() -> Machine:
    from ovms_py.engine.genai import devices

    return Machine(host_memory().total, tuple(devices.supported()), devices.discrete_memory(devices.choose(None)))
