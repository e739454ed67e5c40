"""The stage that writes the OpenVINO model: optimum-cli for the weights, and the original tokenizer beside them."""

import runpy
import sys
from pathlib import Path

from optimum.exporters.openvino.convert import export_tokenizer

from ovms_py.model_files.layout import is_vision_export
from ovms_py.model_files.text import read_json
from ovms_py.repository.export import architectures, checkpoint, original_tokenizer, processor_files
from ovms_py.repository.export.conversion import Conversion


def run(conversion: Conversion) -> None:
    tokenizer = original_tokenizer.load(conversion)  # first: it takes seconds, and the weights may take an hour
    arguments = [
        "--model",
        str(_exportable(conversion)),
        "--disable-convert-tokenizer",
        *conversion.arguments,
        str(conversion.output),
    ]
    sys.argv = ["optimum-cli", "export", "openvino", *arguments]
    runpy.run_module("optimum.commands.optimum_cli", run_name="__main__")
    original_tokenizer.save(conversion)
    export_tokenizer(tokenizer, conversion.output, task=conversion.kind.export_task)
    if is_vision_export(conversion.output):
        processor_files.copy(conversion.source, conversion.output)
    for adapter, _ in architectures.adaptations(read_json(conversion.source / "config.json")):
        if adapter.finish:
            adapter.finish(conversion.output)


def _exportable(conversion: Conversion) -> Path:
    """The source, or a copy in an equal architecture that exports rightly."""
    config = read_json(conversion.source / "config.json")
    if not (steps := list(architectures.adaptations(config))):
        return conversion.source
    weights = None
    for adapter, taken in steps:
        if adapter.weights:
            weights = adapter.weights(taken, weights or checkpoint.read(conversion.source))
        if adapter.register:
            adapter.register()
    copy = conversion.scratch / "adapted"
    checkpoint.write(conversion.source, copy, architectures.exported_config(config), weights)
    return copy
