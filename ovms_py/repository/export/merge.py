"""The stage that merges a LoRA adapter into its base, and leaves an ordinary model's folder for the other stages."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from ovms_py.model_files.text import read_json
from ovms_py.repository.export.architectures import fp8
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.source import checkpoint, original_tokenizer, source_model


def merge(conversion: Conversion) -> None:
    assert conversion.adapter
    merged = conversion.merged
    adapted, _ = source_model.load(conversion)
    model = adapted.merge_and_unload()
    _tie_if_equal(model)
    checkpoint.write(conversion.source, merged, {}, {})  # for the small files
    (merged / "model.safetensors.index.json").unlink()
    if fp8.applies(conversion.source_config):
        model._weight_conversions = None  # or saving would undo the widening in the weights' names
    model.save_pretrained(merged, max_shard_size="1GB")
    for folder in (conversion.source, conversion.adapter):
        original_tokenizer.copy_files(folder, merged, ("generation_config.json",))
    _take_tokenizer(conversion.adapter, merged)


def _tie_if_equal(model: Any) -> None:
    if (head := model.get_output_embeddings()) is None:
        return
    embeddings = model.get_input_embeddings()
    is_tied = torch.equal(head.weight, embeddings.weight)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
    if is_tied:
        head.weight = embeddings.weight


def _take_tokenizer(adapter: Path, merged: Path) -> None:
    """The adapter's files replace the base's. A template may be in a file or in the settings, on either side."""
    settings, own = (read_json(folder / "tokenizer_config.json") for folder in (merged, adapter))
    if own.get("chat_template") or any(adapter.glob("chat_template.*")):
        settings.pop("chat_template", None)
        shutil.rmtree(merged / "additional_chat_templates", ignore_errors=True)
        for path in merged.glob("chat_template.*"):
            path.unlink()
    original_tokenizer.copy_files(adapter, merged)
    if own and (template := settings.get("chat_template")):
        own["chat_template"] = template
    if own or settings:
        (merged / "tokenizer_config.json").write_text(json.dumps(own or settings, indent=2))
