"""What a language model is compiled from, and with which OpenVINO properties."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import openvino

from ovms_py.engine.genai import cpu, int8_activations, vision
from ovms_py.engine.genai.model_files import model_shape
from ovms_py.engine.genai.rewritten import Recipe, RewrittenCopy
from ovms_py.engine.process import run_apart
from ovms_py.settings import ModelSettings
from ovms_py.weights import group_sizes, language_graph, weight_format

logger = logging.getLogger(__name__)

SMALLEST_REWRITTEN = 300_000_000  # bytes of weights; a smaller model is quick anyway, and suffers more from rounding
_GROUPS = (128, 64, 32)  # of activations that share a scale: wider is faster, and rounds more
_FEWEST_GROUPS = 16  # in a token's activations, since a narrow model suffers more from rounding
_ARITHMETIC = {"INFERENCE_PRECISION_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE", "EXECUTION_MODE_HINT"}


def properties(model: ModelSettings, device: str) -> dict[str, Any]:
    """The user's properties, with those nested under this device lifted to the top, where GenAI looks for them."""
    chosen = dict(model.plugin_config)
    nested = dict(chosen.pop("DEVICE_PROPERTIES", {}))
    chosen |= nested.pop(device, None) or nested.pop(device.partition(".")[0], {})
    return chosen | ({"DEVICE_PROPERTIES": nested} if nested else {})


def tuned(model: ModelSettings, device: str) -> ModelSettings:
    return with_balanced_threads(with_fastest_arithmetic(model, device), device)


def with_balanced_threads(model: ModelSettings, device: str) -> ModelSettings:
    """Left alone, OpenVINO gives each thread an equal part of a layer, and all wait for the slowest."""
    devices = {device, (model.draft and model.draft.device) or device}  # a draft gets it too, and only the CPU knows it
    if devices != {"CPU"} or cpu.integers() is not cpu.Integers.VNNI:
        return model
    return replace(model, plugin_config={"TBB_PARTITIONER": "AUTO"} | properties(model, device))


def with_fastest_arithmetic(model: ModelSettings, device: str) -> ModelSettings:
    """With VNNI and no AMX, integer weights are fastest with 8-bit activations, which OpenVINO has only in f32."""
    chosen = properties(model, device)
    if device != "CPU" or chosen.keys() & _ARITHMETIC or weight_format(model.path) not in ("int8", "int4"):
        return model
    if cpu.integers() is not cpu.Integers.VNNI or not (group := _activation_group(model.path)):
        return model
    arithmetic = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": group}
    return replace(model, plugin_config=chosen | arithmetic)


def model_path(model: ModelSettings, device: str, *, stateful: bool = False) -> Path:
    """The model as the engine can serve it, or a copy of that with 8-bit activations where that is faster."""
    chosen = properties(model, device)
    path = vision.servable(model, chosen.get("CACHE_DIR"), stateful=stateful)
    if (
        device != "CPU"
        or _wants_exact_activations(chosen)
        or (model.draft and model.draft.eagle3_mode)  # it finds its inputs by the shape of the graph
        or not (graph := language_graph(path))
        or not (chosen.get("CACHE_DIR") or path.is_relative_to(model.path))  # it is in the temporary folder
        or graph.with_suffix(".bin").stat().st_size < SMALLEST_REWRITTEN
        or cpu.integers() not in _REWRITES
    ):
        return path
    copy = RewrittenCopy(path, _REWRITES[cpu.integers()], chosen.get("CACHE_DIR"))
    if copy.is_current():
        return copy.path
    if not int8_activations.suits(openvino.Core().read_model(graph)):
        return path
    try:
        run_apart(copy.write)  # done here, it would leave a heap that swells the model by up to a gigabyte
    except OSError as error:
        logger.warning(
            "%s will run more slowly than it could: its faster copy could not be made in %s (%s). "
            "To keep it elsewhere, give --cache_dir a folder with room for it.",
            *(model.name, copy.path, error),
        )
        return path
    return copy.path


def _activation_group(folder: Path) -> int | None:
    """One that spans two groups of weights makes OpenVINO fall back on floats, at under half the speed."""
    widest, sizes = max(_GROUPS[-1], model_shape(folder).get("hidden_size", 0) / _FEWEST_GROUPS), group_sizes(folder)
    return next((group for group in _GROUPS if group <= widest and not any(size % group for size in sizes)), None)


def _with_int8_activations(folder: Path, *, as_convolutions: bool) -> dict[str, openvino.Model]:
    file = language_graph(folder)
    assert file
    graph = openvino.Core().read_model(file)
    int8_activations.rewrite(graph, as_convolutions=as_convolutions)
    return {file.name: graph}


_REWRITES = {
    cpu.Integers.AVX2: Recipe("int8-activations", 4, partial(_with_int8_activations, as_convolutions=True)),
    cpu.Integers.AVX512: Recipe("int8-products", 1, partial(_with_int8_activations, as_convolutions=False)),
}


def _wants_exact_activations(chosen: dict[str, Any]) -> bool:
    """OpenVINO's own two ways to turn off the quantising of activations."""
    return str(chosen.get("DYNAMIC_QUANTIZATION_GROUP_SIZE")) == "0" or chosen.get("EXECUTION_MODE_HINT") == "ACCURACY"
