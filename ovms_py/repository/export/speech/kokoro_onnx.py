"""A Kokoro in ONNX's format, which OpenVINO reads by itself. So its conversion and its reference need no PyTorch."""

import json

import openvino
from openvino import opset13

from ovms_py.errors import SetupError
from ovms_py.model_files.layout import TEXT_GRAPH
from ovms_py.model_files.text import read_json
from ovms_py.repository.export.checks.compare import EXACT
from ovms_py.repository.export.conversion import ONNX_GRAPH, Conversion
from ovms_py.repository.export.speech import samples

_ABOVE_THE_REAL_AXIS = "/decoder/decoder/generator/Greater"


def convert(conversion: Conversion) -> None:
    if not (vocabulary := read_json(conversion.source / "tokenizer.json").get("model", {}).get("vocab")):
        raise SetupError("The model has no tokenizer.json that lists its phonemes. Choose a complete copy of it.")
    config = json.dumps({"model_type": "kokoro", "vocab": vocabulary}, indent=2)
    (conversion.output / "config.json").write_text(config, encoding="ascii")
    graph = _read(conversion)
    openvino.save_model(graph, conversion.output / TEXT_GRAPH, compress_to_fp16=conversion.weight_format == "fp16")


def save_reference(conversion: Conversion) -> None:
    source = openvino.Core().compile_model(_read(conversion), "CPU", EXACT)
    samples.Reference({"sound": source(samples.kokoro_inputs(conversion.output))[0].ravel()}).save(conversion)


def _read(conversion: Conversion) -> openvino.Model:
    """Mends the graph's atan2, which gives a negative real number the phase -π where PyTorch gives π.

    OpenVINO's STFT gives such numbers in its first bin, and the voice would come out up to 6 dB off.
    """
    graph = openvino.Core().read_model(conversion.source / ONNX_GRAPH)
    for node in graph.get_ops():
        if node.get_friendly_name() == _ABOVE_THE_REAL_AXIS:
            node.output(0).replace(opset13.greater_equal(*node.input_values()).output(0))
    return graph
