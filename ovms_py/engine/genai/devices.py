"""The devices that OpenVINO sees, what they can do, and the choice among them."""

from enum import Enum, auto
from functools import cache

import numpy as np
import openvino
import openvino.opset13 as ops

from ovms_py.errors import SetupError
from ovms_py.settings import is_npu

_COMPOUND = ("AUTO", "HETERO", "MULTI", "BATCH")
_CHANNELS, _BRIGHTEST, _WEIGHT = 64, 255, 127  # of the trial in cpu_integers


def describe_devices() -> str:
    core = openvino.Core()
    default = choose(None)
    return "\n".join(
        f"{name:<6} {str(core.get_property(name, 'FULL_DEVICE_NAME')).strip()}{' (default)' * (name == default)}"
        for name in core.available_devices
    )


def choose(wanted: str | None) -> str:
    """Unasked, the discrete GPU with the most memory, then an integrated one, then the CPU. Never the NPU."""
    if wanted and wanted.upper() == "CPU":  # listing devices would load every driver for nothing
        return "CPU"
    core = openvino.Core()
    present: list[str] = core.available_devices
    if not wanted:
        gpus = [name for name in present if name.startswith("GPU")]
        return max(gpus, key=lambda name: is_discrete(name) * gpu_memory(name), default="CPU")
    wanted = wanted.upper().replace(" ", "")
    # A lone GPU is listed as GPU, and the first of several as GPU.0. Each answers to both.
    known = {name.removesuffix(".0") for name in present}
    for name in members(wanted):
        if name.removesuffix(".0") not in known:
            raise SetupError(
                f"the device {name} is not present. OpenVINO sees: {', '.join(present)}. "
                "Choose one with --target_device, or install the device's driver."
            )
    return wanted


def members(device: str) -> list[str]:
    """The devices that a name such as HETERO:GPU,CPU needs."""
    kind, _, listed = device.partition(":")
    if kind not in _COMPOUND:
        return [device]
    return [name.partition("(")[0] for name in listed.split(",") if name and not name.startswith("-")]


def first_choice(device: str) -> str:
    """The device that a compound one tries first. Given no list, AUTO takes a discrete GPU, another GPU, or the CPU."""
    if named := members(device):
        return named[0]
    barred = [name.removeprefix("-") for name in device.partition(":")[2].split(",")]
    gpus = [name for name in openvino.Core().available_devices if name.startswith("GPU")]
    allowed = [name for name in gpus if name not in barred and "GPU" not in barred]
    return max(allowed, key=is_discrete, default="CPU")


def runs_on_npu(device: str) -> bool:
    return is_npu(first_choice(device))


def without_fallback(device: str) -> dict[str, bool]:
    """AUTO starts a stateless graph on the CPU while a GPU compiles it, and its cache would be laid out for the CPU."""
    is_fickle = device.startswith("AUTO") and first_choice(device).startswith("GPU")
    return {"ENABLE_STARTUP_FALLBACK": False, "ENABLE_RUNTIME_FALLBACK": False} if is_fickle else {}


def is_discrete(gpu: str) -> bool:
    return bool(openvino.Core().get_property(gpu, "DEVICE_TYPE") == openvino.properties.device.Type.DISCRETE)


def is_on_discrete_gpu(device: str) -> bool:
    return (first := first_choice(device)).startswith("GPU") and is_discrete(first)


def gpu_memory(gpu: str) -> int:
    """In bytes. The plugin cannot tell how much of it other processes are using."""
    return int(openvino.Core().get_property(gpu, "GPU_DEVICE_TOTAL_MEM_SIZE"))


def largest_allocation(gpu: str) -> int:
    return int(openvino.Core().get_property(gpu, "GPU_DEVICE_MAX_ALLOC_MEM_SIZE"))


class Integers(Enum):
    """How a CPU multiplies 8-bit integers."""

    AVX2 = auto()  # these two are without VNNI, and add neighbouring products in 16 bits
    AVX512 = auto()
    VNNI = auto()
    AMX = auto()
    OTHER = auto()  # Arm, or x86 before AVX2


@cache
def cpu_integers() -> Integers:
    """OpenVINO is asked by trial, which works on every operating system."""
    image = ops.parameter([1, _CHANNELS, 1, -1], np.float32)
    bounds = np.float32(0), np.float32(_BRIGHTEST)
    weights = ops.convert(np.full((_CHANNELS, _CHANNELS, 1, 1), _WEIGHT, np.int8), np.float32)
    product = ops.convolution(
        ops.fake_quantize(image, *bounds, *bounds, 256),
        ops.multiply(weights, np.float32(0.5)),
        strides=[1, 1],
        pads_begin=[0, 0],
        pads_end=[0, 0],
        dilations=[1, 1],
    )
    compiled = openvino.Core().compile_model(openvino.Model([product], [image]), "CPU", {"INFERENCE_NUM_THREADS": 1})
    result = compiled(np.full((1, _CHANNELS, 1, _CHANNELS), _BRIGHTEST, np.float32))[0]
    layers = (node.get_rt_info() for node in compiled.get_runtime_model().get_ops())
    kernels = [layer["primitiveType"].astype(str) for layer in layers if layer["layerType"] == "Convolution"]
    return classify_kernel(" ".join(kernels), result.max() / (_CHANNELS * _BRIGHTEST * _WEIGHT * 0.5))


def classify_kernel(kernel: str, share: float) -> Integers:
    """`share` is how much of the largest possible sum the kernel got. Sums of 16 bits clip at about half."""
    kernel = kernel.lower()
    if "avx" not in kernel or not kernel.endswith("i8"):
        return Integers.OTHER
    if "amx" in kernel:
        return Integers.AMX
    if share > 0.9:
        return Integers.VNNI
    return Integers.AVX512 if "avx512" in kernel else Integers.AVX2
