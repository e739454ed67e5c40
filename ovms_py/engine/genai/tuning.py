"""What a language model is compiled from, and with which OpenVINO properties."""

import logging
from pathlib import Path
from typing import Any

import openvino

from ovms_py.engine.genai import int8_activations
from ovms_py.engine.genai.model_files import weights_size
from ovms_py.engine.genai.rewritten import RewrittenCopy
from ovms_py.engine.process import run_apart
from ovms_py.settings import ModelSettings

logger = logging.getLogger(__name__)

SMALLEST_REWRITTEN = 500_000_000  # bytes of weights; a smaller model is quick anyway, and suffers more from rounding


def properties(model: ModelSettings, device: str) -> dict[str, Any]:
    """The user's properties, with those nested under this device lifted to the top, where GenAI looks for them."""
    chosen = dict(model.plugin_config)
    nested = dict(chosen.pop("DEVICE_PROPERTIES", {}))
    chosen |= nested.pop(device, None) or nested.pop(device.partition(".")[0], {})
    return chosen | ({"DEVICE_PROPERTIES": nested} if nested else {})


def model_path(model: ModelSettings, device: str) -> Path:
    """The model itself, or a copy of it with 8-bit activations where that is faster."""
    chosen = properties(model, device)
    if (
        device != "CPU"
        or _wants_exact_activations(chosen)
        or (model.draft and model.draft.eagle3_mode)  # it finds its inputs by the shape of the graph
        or not model.path.is_dir()
        or weights_size(model.path) < SMALLEST_REWRITTEN
        or not int8_activations.suits_this_cpu()
    ):
        return model.path
    copy = RewrittenCopy(model.path, chosen.get("CACHE_DIR"))
    if copy.is_current():
        return copy.path
    if not int8_activations.suits(openvino.Core().read_model(model.path / "openvino_model.xml")):
        return model.path
    try:
        run_apart(copy.write)  # done here, it would leave a heap that swells the model by up to a gigabyte
    except OSError as error:
        logger.warning(
            "%s will run more slowly than it could: its faster copy could not be made in %s (%s). "
            "To keep it elsewhere, give --cache_dir a folder with room for it.",
            *(model.name, copy.path, error),
        )
        return model.path
    return copy.path


def _wants_exact_activations(chosen: dict[str, Any]) -> bool:
    """OpenVINO's own two ways to turn off the quantising of activations."""
    return str(chosen.get("DYNAMIC_QUANTIZATION_GROUP_SIZE")) == "0" or chosen.get("EXECUTION_MODE_HINT") == "ACCURACY"
