"""The stage that writes the OpenVINO model: optimum-cli for the weights, and the original tokenizer beside them."""

import json
import shutil
import sys
from pathlib import Path

import optimum.exporters.openvino.model_configs  # noqa: F401 (registers the exporters)
from optimum.commands import optimum_cli
from optimum.exporters.openvino.convert import export_tokenizer
from optimum.exporters.tasks import TasksManager

from ovms_py.kinds import describes_eagle3
from ovms_py.model_files.layout import is_vision_export
from ovms_py.model_files.text import read_json
from ovms_py.repository.export import architectures
from ovms_py.repository.export.conversion import Bounds, Conversion, Exporters
from ovms_py.repository.export.source import checkpoint, original_tokenizer


def list_exporters() -> Exporters:
    return {
        model_type: {
            task: Bounds(export.func.MIN_TRANSFORMERS_VERSION, getattr(export.func, "MAX_TRANSFORMERS_VERSION", None))
            for task, export in backends.get("openvino", {}).items()
        }
        for model_type, backends in TasksManager._SUPPORTED_MODEL_TYPE.items()
    }


def convert(conversion: Conversion) -> None:
    if describes_eagle3(conversion.source_config):
        return export_weights(conversion)
    tokenizer = original_tokenizer.load(conversion)  # first: it takes seconds, and the weights may take an hour
    export_weights(conversion)
    original_tokenizer.save(conversion)
    export_tokenizer(tokenizer, conversion.output, task=conversion.kind.export_task)
    if is_vision_export(conversion.output):
        copy_processor_files(conversion.source, conversion.output)
    for adapter, _ in architectures.adaptations(conversion.source_config):
        if adapter.finish:
            adapter.finish(conversion.output)


def export_weights(conversion: Conversion) -> None:
    arguments = ["--model", str(_exportable(conversion)), "--disable-convert-tokenizer", *conversion.arguments]
    sys.argv = ["optimum-cli", "export", "openvino", *arguments, str(conversion.output)]
    optimum_cli.main()


def _exportable(conversion: Conversion) -> Path:
    """The source, or a copy that its adapters have rewritten as an equivalent architecture."""
    config = conversion.source_config
    if not (steps := list(architectures.adaptations(config))):
        return conversion.source
    weights = None
    for adapter, config_before in steps:
        if adapter.weights:
            weights = adapter.weights(config_before, weights or checkpoint.read(conversion.source))
        if adapter.register:
            adapter.register()
    copy = conversion.scratch / "adapted"
    checkpoint.write(conversion.source, copy, architectures.exported_config(config), weights)
    return copy


def copy_processor_files(source: Path, target: Path) -> None:
    """A vision model's. optimum writes them only if it can load the processor, and says nothing when it cannot."""
    for pattern in ("*processor_config.json", "chat_template.*"):
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)
    # transformers 5 nests it, where openvino-genai finds it only if the model also takes video.
    if nested := read_json(source / "processor_config.json").get("image_processor"):
        (target / "preprocessor_config.json").write_text(json.dumps(nested, indent=2), encoding="utf-8")
    # The processor's template, which knows images, must come before the tokenizer's.
    template = read_json(source / "chat_template.json").get("chat_template")
    if isinstance(template, str) and not (source / "chat_template.jinja").exists():
        (target / "chat_template.jinja").write_bytes(template.encode())
