"""The devices that OpenVINO sees, what they can do, and the choice among them."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np
import openvino
import openvino.opset13 as ops

from ovms_py.errors import SetupError
from ovms_py.settings import is_npu

_COMPOUND = ("AUTO", "HETERO", "MULTI", "BATCH")
_INTEL = "vendor=0x8086"  # in a GPU's DEVICE_ARCHITECTURE
_CL_ALL_DEVICES, _CL_DEVICE_NAME, _CL_DRIVER_VERSION = 0xFFFFFFFF, 0x102B, 0x102D
_CHANNELS, _BRIGHTEST, _WEIGHT = 64, 255, 127  # of the trial in cpu_integers


def describe_devices() -> str:
    default = choose(None)
    return "\n".join(
        f"{name:<6} {full_name(name)}{' (default)' * (name == default)}" for name in openvino.Core().available_devices
    )


def supported() -> list[str]:
    """The devices that are present, less other vendors' GPUs: OpenVINO lists them, but is not tested on them."""
    core = openvino.Core()
    present: list[str] = core.available_devices
    return [name for name in present if "GPU" not in name or _INTEL in core.get_property(name, "DEVICE_ARCHITECTURE")]


def full_name(device: str) -> str:
    return str(openvino.Core().get_property(device, "FULL_DEVICE_NAME")).strip()


def driver(device: str) -> str | None:
    """Its version."""
    if is_npu(device):
        return str(openvino.Core().get_property(device, "NPU_DRIVER_VERSION"))
    if device.startswith("GPU"):  # OpenVINO does not tell, and names a GPU after OpenCL's name for it
        ours = full_name(device)
        return ", ".join(sorted({version for name, version in _opencl_drivers() if ours.startswith(name)})) or None
    return None


def _opencl_drivers() -> Iterator[tuple[str, str]]:
    """The name of each OpenCL device, and its driver's version."""
    opencl = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else "libOpenCL.so.1")

    def listed(function: Any, *arguments: object) -> list[ctypes.c_void_p]:
        found, count = (ctypes.c_void_p * 64)(), ctypes.c_uint32()
        function(*arguments, len(found), found, ctypes.byref(count))
        return [ctypes.c_void_p(handle) for handle in found[: count.value]]

    def text(device: ctypes.c_void_p, what: int) -> str:
        value = ctypes.create_string_buffer(1024)
        opencl.clGetDeviceInfo(device, what, ctypes.c_size_t(len(value)), value, None)
        return value.value.decode(errors="replace").strip()

    for platform in listed(opencl.clGetPlatformIDs):
        for device in listed(opencl.clGetDeviceIDs, platform, ctypes.c_uint64(_CL_ALL_DEVICES)):
            yield text(device, _CL_DEVICE_NAME), text(device, _CL_DRIVER_VERSION)


def accelerators(device: str) -> list[str]:
    """The GPUs and NPUs that a name such as HETERO:GPU,CPU may run on."""
    return [name for name in members(device) or [first_choice(device)] if name != "CPU"]


def identity(device: str) -> list[str]:
    """Changes when any accelerator in `device` does, or its driver."""
    facts = []
    for name in accelerators(device):
        with suppress(RuntimeError, OSError):  # the NPU's pipeline can run with no NPU
            facts += [full_name(name), driver(name) or ""]
    return facts


def choose(wanted: str | None) -> str:
    """Unasked, the discrete Intel GPU with the most memory, then an integrated one, then the CPU. Never the NPU."""
    if wanted and wanted.upper() == "CPU":  # listing devices would load every driver for nothing
        return "CPU"
    if not wanted:
        gpus = [name for name in supported() if name.startswith("GPU")]
        return max(gpus, key=lambda name: is_discrete(name) * gpu_memory(name), default="CPU")
    present: list[str] = openvino.Core().available_devices
    wanted = wanted.upper().replace(" ", "")
    # A lone GPU is listed as GPU, and the first of several as GPU.0. Each answers to both.
    known = {name.removesuffix(".0") for name in present}
    for name in members(wanted):
        if name.removesuffix(".0") not in known:
            raise SetupError(
                f"the device {name} is not present. OpenVINO sees: {', '.join(present)}. "
                "Choose one with --target_device, or install the device's driver."
            )
    return "NPU" if is_npu(wanted) else _without_npu(wanted)


def _without_npu(device: str) -> str:
    """genai knows an NPU only as NPU, and yet compiles a stateful model for it if a name so much as contains that."""
    kind, _, listed = device.partition(":")
    others = ",".join(name for name in listed.split(",") if "NPU" not in name)
    return f"{kind}:{others}" if others else kind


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


def without_fallback(device: str) -> dict[str, bool]:
    """AUTO starts a stateless graph on the CPU while a GPU compiles it, and its cache would be laid out for the CPU."""
    is_fickle = device.startswith("AUTO") and first_choice(device).startswith("GPU")
    return {"ENABLE_STARTUP_FALLBACK": False, "ENABLE_RUNTIME_FALLBACK": False} if is_fickle else {}


def is_discrete(gpu: str) -> bool:
    return bool(openvino.Core().get_property(gpu, "DEVICE_TYPE") == openvino.properties.device.Type.DISCRETE)


def is_on_discrete_gpu(device: str) -> bool:
    return (first := first_choice(device)).startswith("GPU") and is_discrete(first)


def discrete_memory(device: str) -> int:
    """In bytes. It is 0 for a device that draws on the machine's memory."""
    return gpu_memory(first_choice(device)) if is_on_discrete_gpu(device) else 0


def gpu_memory(gpu: str) -> int:
    """In bytes. The plugin cannot tell how much of it other processes are using."""
    return int(openvino.Core().get_property(gpu, "GPU_DEVICE_TOTAL_MEM_SIZE"))


def largest_allocation(gpu: str) -> int:
    return int(openvino.Core().get_property(gpu, "GPU_DEVICE_MAX_ALLOC_MEM_SIZE"))


def cpu_threads(**properties: Any) -> int:
    """How many OpenVINO gives a model with these properties."""
    number = ops.parameter([1], np.float32)
    compiled = openvino.Core().compile_model(openvino.Model([ops.relu(number)], [number]), "CPU", properties)
    return int(compiled.get_property("INFERENCE_NUM_THREADS"))


def other_core_choices() -> dict[str, dict[str, Any]]:
    """The properties for each way to use this CPU's cores that may beat OpenVINO's own, which the plan leaves alone.

    OpenVINO gives a language model one thread on each performance core. It adds the efficiency cores only where there
    are about four of them to each.
    """

    def using(cores: str, *, hyper_threading: bool) -> dict[str, Any]:
        properties = {"SCHEDULING_CORE_TYPE": cores, "ENABLE_HYPER_THREADING": hyper_threading}
        return properties | {"INFERENCE_NUM_THREADS": cpu_threads(**properties, INFERENCE_NUM_THREADS=4096)}

    fast, every = using("PCORE_ONLY", hyper_threading=False), using("ANY_CORE", hyper_threading=False)
    doubled = using("ANY_CORE", hyper_threading=True)
    choices: dict[str, dict[str, Any]] = {}
    if fast["INFERENCE_NUM_THREADS"] < every["INFERENCE_NUM_THREADS"]:
        choices |= {"performance cores": fast, "all cores": every}
    if every["INFERENCE_NUM_THREADS"] < doubled["INFERENCE_NUM_THREADS"]:
        choices["hyper-threading"] = doubled
    return choices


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
