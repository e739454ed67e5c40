"""An FP8 checkpoint, loaded on a CPU with its weights widened: by transformers itself wherever that is right."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import transformers

from ovms_py.model_files.text import read_json
from ovms_py.repository.export import checkpoint
from ovms_py.repository.export.architectures import fp8


def loadable(folder: Path, scratch: Path) -> tuple[Path, dict[str, Any]]:
    """A folder and options for from_pretrained."""
    weights = checkpoint.read(folder)
    if not any(".experts." in name for name in weights):
        return folder, widening_options()
    # transformers joins the experts' weights first, and then drops their scales.
    if not (copy := scratch / "widened").exists():
        config = read_json(folder / "config.json")
        checkpoint.write(folder, copy, fp8.ADAPTER.config(config), fp8.widen(config, weights))
    return copy, {}


def widening_options() -> dict[str, Any]:
    # transformers imports Triton for kernels that widening never calls, and PyTorch for a CPU comes without it.
    if not importlib.util.find_spec("triton"):
        importlib.import_module("transformers.modeling_utils")  # PyTorch itself must not see the stand-in
        sys.modules["triton"] = ModuleType("triton")
        try:
            importlib.import_module("transformers.integrations.finegrained_fp8")
        finally:
            del sys.modules["triton"]
    return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
