"""Which of the CPU's instructions the engines use. A laptop has fewer than a server, and that changes who is faster."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import psutil

from ovms_py.engine.genai import devices
from scripts.support.command import ScriptError

_CAPS = ("ONEDNN_MAX_CPU_ISA", "OV_CPU_MAX_ISA")  # with the first alone, OpenVINO's own kernels give NaN
_IN_CTRANSLATE2 = {"CT2_FORCE_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2_E1"}  # it has oneDNN too; E1 is VNNI
_AVX2 = ("AVX", "AVX2", "FMA", "F16C", "BMI2")
_IN_GGML = {"AVX2_VNNI": (*_AVX2, "AVX_VNNI"), "AVX2": _AVX2}  # by OpenVINO's name


def hold_to_laptop() -> str:
    """Caps the processes that this one starts, and gives the cap. OpenVINO must not have run here yet."""
    os.environ.update(dict.fromkeys(_CAPS, "AVX2_VNNI") | _IN_CTRANSLATE2)
    # The server chooses its arithmetic by the same trial, so it then chooses as on a Core Ultra.
    match devices.cpu_integers():
        case devices.Integers.VNNI:
            return "AVX2_VNNI"
        case devices.Integers.AVX2:
            os.environ.update(dict.fromkeys(_CAPS, "AVX2"))
            return "AVX2"
    raise ScriptError("--laptop needs an x86 CPU with AVX2.")


def ggml_features(program: Path, log: str) -> list[str]:
    """What the CPU kernels of llama.cpp or whisper.cpp were built with, such as AVX2."""
    if not (line := re.search(r"system_info:.* CPU : (.*)", log)):
        raise ScriptError(f"{program} did not print its system_info:\n{log[-2000:]}")
    return re.findall(r"(\w+) = 1\b", line[1])


def check_peer(features: Collection[str], cap: str, program: str = "llama-server") -> None:
    """ggml's instructions are fixed when it is built."""
    wanted = _IN_GGML[cap]
    extra = [name for name in features if name.startswith(("AVX", "AMX")) and name not in wanted]
    faults = [f"has {name}" for name in extra] + [f"lacks {name}" for name in wanted if name not in features]
    if faults:
        flags = " ".join(f"-DGGML_{name}=ON" for name in wanted)
        raise ScriptError(
            f"With --laptop, all engines get the same instructions, but this {program} {', '.join(faults)}. "
            f"Build it in a new folder, with cmake -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=OFF {flags}"
        )


def describe(cap: str | None, peer_features: Collection[str]) -> str:
    kernels = {
        "AVX2_VNNI": "is held to a Core Ultra's kernels, AVX2 and AVX-VNNI",
        "AVX2": "is held to AVX2 alone, since this CPU lacks a Core Ultra's AVX-VNNI",
        None: f"is held to {held}" if (held := os.environ.get(_CAPS[0])) else "uses all of its instructions",
    }
    cpu = f"{devices.full_name('CPU')}, {psutil.cpu_count(logical=False)} cores. OpenVINO {kernels[cap]}."
    return f"{cpu} llama.cpp is built with {', '.join(peer_features)}." if peer_features else cpu
