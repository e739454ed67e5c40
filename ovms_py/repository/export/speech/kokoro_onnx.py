"""A Kokoro in ONNX's format, which OpenVINO reads by itself. So its conversion and its reference need no PyTorch."""

import json

import openvino

from ovms_py.errors import SetupError
from ovms_py.model_files.layout import TEXT_GRAPH
from ovms_py.model_files.text import read_json
from ovms_py.repository.export.checks.compare import EXACT
from ovms_py.repository.export.conversion import ONNX_GRAPH, Conversion
from ovms_py.repository.export.speech import samples


def convert(conversion: Conversion) -> None:
    if not (vocabulary := read_json(conversion.source / "tokenizer.json").get("model", {}).get("vocab")):
        raise SetupError("The model has no tokenizer.json that lists its phonemes. Choose a complete copy of it.")
    config = json.dumps({"model_type": "kokoro", "vocab": vocabulary}, indent=2)
    (conversion.output / "config.json").write_text(config, encoding="ascii")
    graph = openvino.Core().read_model(conversion.source / ONNX_GRAPH)
    openvino.save_model(graph, conversion.output / TEXT_GRAPH, compress_to_fp16=conversion.weight_format == "fp16")


def save_reference(conversion: Conversion) -> None:
    source = openvino.Core().compile_model(conversion.source / ONNX_GRAPH, "CPU", EXACT)
    samples.Reference({"sound": source(samples.kokoro_inputs(conversion.output))[0].ravel()}).save(conversion)
