"""The stage that writes the OpenVINO model: optimum-cli for the weights, and the original tokenizer beside them."""

import runpy
import shutil
import sys
from pathlib import Path

from optimum.exporters.openvino.convert import export_tokenizer

from ovms_py.repository.export import dense_granite, original_tokenizer
from ovms_py.repository.export.conversion import Conversion
from ovms_py.text_files import read_json


def run(conversion: Conversion) -> None:
    arguments = [
        "--model",
        str(_exportable(conversion)),
        "--disable-convert-tokenizer",
        *conversion.arguments,
        str(conversion.output),
    ]
    sys.argv = ["optimum-cli", "export", "openvino", *arguments]
    runpy.run_module("optimum.commands.optimum_cli", run_name="__main__")
    original_tokenizer.copy_files(conversion.source, conversion.output)
    export_tokenizer(original_tokenizer.load(conversion), conversion.output, task=conversion.kind.export_task)


def _exportable(conversion: Conversion) -> Path:
    """The source, or a copy in an equal architecture that exports rightly."""
    if not dense_granite.applies(read_json(conversion.source / "config.json")):
        return conversion.source
    copy = conversion.scratch / "dense"
    shutil.copytree(conversion.source, copy, ignore=shutil.ignore_patterns(".*", "*.safetensors*", "*.bin*"))
    dense_granite.rewrite(conversion.source, copy)
    return copy
