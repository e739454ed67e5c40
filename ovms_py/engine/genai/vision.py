"""A vision-language export, made into a folder that the engine serves from token ids."""

import tempfile
from functools import cache
from pathlib import Path

import openvino

from ovms_py.engine.genai import language_part
from ovms_py.engine.genai.rewritten import Recipe, RewrittenCopy
from ovms_py.engine.genai.spelling import Speller, digit_tokenizer
from ovms_py.engine.process import run_apart
from ovms_py.errors import SetupError
from ovms_py.settings import ModelSettings
from ovms_py.sight import read_sight
from ovms_py.text_files import read_json
from ovms_py.weights import TEXT_GRAPH, VISION_LANGUAGE_GRAPH, is_vision_export


def sees(model: ModelSettings) -> bool:
    return not model.text_only and read_sight(model.path) is not None


def speller(model: ModelSettings) -> Speller | None:
    """None for a pipeline that takes ids as they are."""
    sight = None if model.text_only else read_sight(model.path)
    return Speller(model.path, sight) if sight else None


def servable(model: ModelSettings, cache_dir: str | None, *, stateful: bool) -> Path:
    """The model's own path, unless it is a vision-language export."""
    if not is_vision_export(model.path):
        return model.path
    if not sees(model):
        recipe = Recipe("text-only", 1, _for_text, links_others=False)
    elif stateful and read_json(model.path / "config.json")["model_type"] in language_part.STATEFUL_MENDS:
        recipe = Recipe("from-ids-stateful", 1, _from_ids_for_stateful)
    else:
        recipe = Recipe("from-ids", 1, _from_ids, rewrites_weights=False)
    copy = RewrittenCopy(model.path, recipe, cache_dir)
    try:
        if not copy.is_current():
            run_apart(copy.write) if recipe.rewrites_weights else copy.write()
    except OSError as error:
        if recipe.rewrites_weights:
            raise SetupError(
                f"a copy of its language model could not be made in {copy.path} ({error}). "
                "Give --cache_dir a folder with room for it."
            ) from None
        copy = RewrittenCopy(model.path, recipe, _scratch().name)  # links and small files: a read-only model works
        copy.write()
    return copy.path


@cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="ovms-py-")


def _for_text(folder: Path) -> dict[str, openvino.Model]:
    return {TEXT_GRAPH: language_part.for_text(folder)}


def _from_ids(folder: Path) -> dict[str, openvino.Model]:
    sight = read_sight(folder)
    assert sight
    return {"openvino_tokenizer.xml": digit_tokenizer(folder, sight)}


def _from_ids_for_stateful(folder: Path) -> dict[str, openvino.Model]:
    return _from_ids(folder) | {VISION_LANGUAGE_GRAPH: language_part.for_stateful(folder)}
