"""The real models that tests and scripts use, pulled once into the checkout's repository."""

import subprocess
import sys
import tomllib
from pathlib import Path

from ovms_py.model_files.layout import language_graph
from scripts.support.checkout import ROOT
from scripts.support.command import ScriptError

REPOSITORY = ROOT / "models"
TESTED: dict[str, str] = tomllib.loads((REPOSITORY / "tested.toml").read_text(encoding="utf-8"))
COMMAND = [sys.executable, "-m", "ovms_py"]
# By default OpenVINO rounds as suits the CPU, to bfloat16 or to 8 bits, and a small model then says other words.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def pulled(model: str, bits: int = 8) -> Path:
    """The folder of a role in models/tested.toml, or of a Hugging Face repository."""
    name, repository = TESTED.get(model, model), REPOSITORY if bits == 8 else REPOSITORY / f"int{bits}"
    if not language_graph(repository / name):
        flags = ["--pull", "--source_model", name, "--model_repository_path", str(repository)]
        flags += [] if bits == 8 else ["--weight-format", f"int{bits}"]
        if subprocess.run([*COMMAND, *flags]).returncode:
            raise ScriptError(f"{model} is no folder here, and could not be pulled.")
    return repository / name


def model_folder(model: str, bits: int = 8) -> Path:
    """What a command's --model names: a path, or else a model to pull."""
    return Path(model).resolve() if Path(model).exists() else pulled(model, bits)
