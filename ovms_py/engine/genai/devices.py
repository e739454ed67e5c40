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
    """Unasked, the discrete GPU with the most free memory, then an integrated one, then the CPU. Never the NPU."""
    if wanted and wanted.upper() == "CPU":  # listing devices would load every driver for nothing
        return "CPU"
    core = openvino.Core()
    present: list[str] = core.available_devices
    if not wanted:
        gpus = [name for name in present if name.startswith("GPU")]
        return max(gpus, key=lambda name: free_memory(name) or 0, default="CPU")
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


def is_npu(device: str) -> bool:
    return device.startswith("NPU")


def may_use_gpu(device: str) -> bool:
    return any(name.startswith("GPU") for name in members(device) or openvino.Core().available_devices)


def free_memory(device: str) -> int | None:
    """In bytes, for a discrete GPU. Every other device uses the machine's memory."""
    if not device.startswith("GPU"):
        return None
    core = openvino.Core()
    if core.get_property(device, "DEVICE_TYPE") != openvino.properties.device.Type.DISCRETE:
        return None
    used = sum(core.get_property(device, "GPU_MEMORY_STATISTICS").values())
    return int(core.get_property(device, "GPU_DEVICE_TOTAL_MEM_SIZE") - used)
