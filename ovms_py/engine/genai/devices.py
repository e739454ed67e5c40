"""The devices that OpenVINO sees, and the choice among them."""

import openvino

from ovms_py.errors import SetupError

_COMPOUND = ("AUTO", "HETERO", "MULTI", "BATCH")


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


def is_npu(device: str) -> bool:
    return device.startswith("NPU")


def runs_on_npu(device: str) -> bool:
    return is_npu(first_choice(device))


def without_fallback(device: str) -> dict[str, bool]:
    """AUTO starts a stateless graph on the CPU while a GPU compiles it, and its cache would be laid out for the CPU."""
    is_fickle = device.startswith("AUTO") and first_choice(device).startswith("GPU")
    return {"ENABLE_STARTUP_FALLBACK": False, "ENABLE_RUNTIME_FALLBACK": False} if is_fickle else {}


def is_discrete(gpu: str) -> bool:
    return bool(openvino.Core().get_property(gpu, "DEVICE_TYPE") == openvino.properties.device.Type.DISCRETE)


def gpu_memory(gpu: str) -> int:
    """In bytes. The plugin cannot tell how much of it other processes are using."""
    return int(openvino.Core().get_property(gpu, "GPU_DEVICE_TOTAL_MEM_SIZE"))


def largest_allocation(gpu: str) -> int:
    return int(openvino.Core().get_property(gpu, "GPU_DEVICE_MAX_ALLOC_MEM_SIZE"))
