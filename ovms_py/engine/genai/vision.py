"""A vision-language export, made into a folder that the engine serves from token ids."""

import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import openvino

from ovms_py.engine.genai import language_part, llava
from ovms_py.engine.genai.feed import Feed
from ovms_py.engine.genai.rewritten import Recipe, RewrittenCopy
from ovms_py.engine.genai.spelling import Speller, digit_tokenizer
from ovms_py.settings import ModelSettings
from ovms_py.sight import read_sight
from ovms_py.text_files import read_json
from ovms_py.weights import TEXT_GRAPH, VISION_LANGUAGE_GRAPH, is_vision_export


def sees(model: ModelSettings) -> bool:
    return not model.text_only and read_sight(model.path) is not None


def feed(model: ModelSettings, device: str, properties: Mapping[str, Any], *, stateful: bool) -> Feed:
    if model.text_only or (sight := read_sight(model.path)) is None:
        return Feed()
    if _takes_embeddings(model, stateful):
        return llava.Embedder(model.path, device, properties)
    return Speller(model.path, sight)


def servable(model: ModelSettings, cache_dir: str | None, *, stateful: bool) -> Path:
    """The model's own path, unless it is a vision-language export."""
    if not is_vision_export(model.path):
        return model.path
    if not sees(model):
        recipe = Recipe("text-only", 1, _for_text, links_others=False)
    elif _takes_embeddings(model, stateful):
        recipe = Recipe("from-embeddings", 1, _without_encoder, rewrites_weights=False)
    elif stateful and _architecture(model) in language_part.STATEFUL_MENDS:
        recipe = Recipe("from-ids-stateful", 1, _from_ids_for_stateful)
    else:
        recipe = Recipe("from-ids", 1, _from_ids, rewrites_weights=False)
    copy = RewrittenCopy(model.path, recipe, cache_dir)
    if recipe.rewrites_weights:
        return copy.required()
    try:
        if not copy.is_current():
            copy.write()
    except OSError:
        copy = RewrittenCopy(model.path, recipe, _scratch().name)  # links and small files: a read-only model works
        copy.write()
    return copy.path


def _architecture(model: ModelSettings) -> str:
    return str(read_json(model.path / "config.json")["model_type"])


def _takes_embeddings(model: ModelSettings, stateful: bool) -> bool:
    return not stateful and _architecture(model) == "llava"


@cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="ovms-py-")


def _for_text(folder: Path) -> dict[str, openvino.Model]:
    return {TEXT_GRAPH: language_part.for_text(folder)}


def _without_encoder(folder: Path) -> dict[str, openvino.Model]:
    return {llava.ENCODER: llava.blank_encoder()}


def _from_ids(folder: Path) -> dict[str, openvino.Model]:
    sight = read_sight(folder)
    assert sight
    return {"openvino_tokenizer.xml": digit_tokenizer(folder, sight)}


def _from_ids_for_stateful(folder: Path) -> dict[str, openvino.Model]:
    return _from_ids(folder) | {VISION_LANGUAGE_GRAPH: language_part.for_stateful(folder)}
