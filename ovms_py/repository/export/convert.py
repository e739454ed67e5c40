"""The stage that writes the OpenVINO model: optimum-cli for the weights, and the original tokenizer beside them."""

import runpy
import shutil
import sys
from pathlib import Path

from optimum.exporters.openvino.convert import export_tokenizer

from ovms_py.repository.export import dense_granite, original_tokenizer
from ovms_py.repository.export.conversion import OPTIMUM_TASKS, Job
from ovms_py.text_files import read_json


def run(job: Job) -> None:
    arguments = ["--model", str(_exportable(job)), "--disable-convert-tokenizer", *job.arguments, str(job.output)]
    sys.argv = ["optimum-cli", "export", "openvino", *arguments]
    runpy.run_module("optimum.commands.optimum_cli", run_name="__main__")
    original_tokenizer.copy_files(job.source, job.output)
    export_tokenizer(original_tokenizer.load(job), job.output, task=OPTIMUM_TASKS[job.task])


def _exportable(job: Job) -> Path:
    """The source, or a copy in an equal architecture that exports rightly."""
    if not dense_granite.applies(read_json(job.source / "config.json")):
        return job.source
    copy = job.scratch / "dense"
    shutil.copytree(job.source, copy, ignore=shutil.ignore_patterns(".*", "*.safetensors*", "*.bin*"))
    dense_granite.rewrite(job.source, copy)
    return copy
