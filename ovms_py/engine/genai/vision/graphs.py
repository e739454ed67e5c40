"""The rewritten copy of a vision-language export that the engine loads. Its language model reads embeddings."""

from typing import Literal

import numpy
import openvino
import openvino.opset15 as op

from ovms_py.engine.genai.rewrites.store import Rewrite
from ovms_py.engine.genai.vision import sheets
from ovms_py.engine.genai.vision.token_ids import digit_tokenizer
from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import TEXT_GRAPH, VISION_LANGUAGE_GRAPH

PromptForm = Literal["ids", "embeddings", "digits", "sheets"]  # what the pipeline is handed

_TABLES = {"inputs_embeds": "text_embeddings", "per_layer_inputs": "text_embeddings_per_layer"}
_TEXT_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}


def choose(folder: ModelFolder, *, takes_images: bool, batches: bool) -> tuple[PromptForm, Rewrite]:
    if not takes_images:
        return "ids", Rewrite("text-only", 1, "only its text is served", _text_only, links_other_graphs=False)
    if folder.vision and folder.vision.normalization:
        purpose = "the server encodes each image once, for all the turns of a conversation"
        if batches:
            return "embeddings", Rewrite("from-embeddings", 2, purpose, sheets.stand_in_files, copies_weights=False)
        return "sheets", Rewrite("from-sheets", 1, purpose, _from_sheets, copies_weights=False)
    purpose = "the engine takes only text for it, and would tokenize a client's words anew"
    if not batches and folder.config["model_type"] in _STATEFUL_FIXES:
        return "digits", Rewrite("from-ids-stateful", 1, purpose, _from_digits_for_stateful)
    return "digits", Rewrite("from-ids", 1, purpose, _from_digits, copies_weights=False)


def _text_only(folder: ModelFolder) -> dict[str, openvino.Model]:
    return {TEXT_GRAPH: for_text(folder)}


def _from_sheets(folder: ModelFolder) -> dict[str, openvino.Model | bytes]:
    return sheets.stand_in_files(folder) | {"openvino_tokenizer.xml": digit_tokenizer(folder, sheets.IMAGE_TOKEN)}


def _from_digits(folder: ModelFolder) -> dict[str, openvino.Model]:
    return {"openvino_tokenizer.xml": digit_tokenizer(folder)}


def _from_digits_for_stateful(folder: ModelFolder) -> dict[str, openvino.Model]:
    return _from_digits(folder) | {VISION_LANGUAGE_GRAPH: _for_stateful(folder)}


def for_text(folder: ModelFolder) -> openvino.Model:
    """The language model joined with its tables of embeddings, so that it takes ids like any other."""
    core, config = openvino.Core(), folder.config
    language = core.read_model(folder.path / VISION_LANGUAGE_GRAPH)
    inputs = {node.output(0).any_name: node for node in language.get_parameters()}
    ids = inputs.setdefault("input_ids", _parameter("input_ids"))
    for name in _TABLES.keys() & inputs.keys():
        table = core.read_model(folder.path / f"openvino_{_TABLES[name]}_model.xml")
        _replace_input(table.get_parameters()[0], ids.output(0))
        embeddings = table.get_results()[0].input_value(0)
        embeddings.set_names(set())
        if scale := config.get("scale_emb"):
            embeddings = op.multiply(embeddings, numpy.float32(scale)).output(0)
        _replace_input(inputs.pop(name), embeddings)
    for name in {"token_type_ids", "visual_pos_masks"} & inputs.keys():
        zero = op.constant(0, inputs[name].get_element_type())
        _replace_input(inputs.pop(name), op.broadcast(zero, op.shape_of(ids)).output(0))
    if features := inputs.pop("deepstack_visual_embeds", None):
        layers = len(config["vision_config"]["deepstack_visual_indexes"])
        _replace_input(
            features, op.constant(numpy.zeros((layers, 1, features.partial_shape[2].get_length()), "f4")).output(0)
        )
    if (axes := inputs.get("position_ids")) and len(axes.partial_shape) == 3:  # Qwen's, which are all alike for text
        flat = inputs["position_ids"] = _parameter("position_ids")
        _replace_input(axes, op.concat([op.unsqueeze(flat, 0)] * axes.partial_shape[0].get_length(), 0).output(0))
    if unknown := sorted(inputs.keys() - _TEXT_INPUTS):
        raise SetupError(f"{folder.path}: its language model cannot be served, as it needs the input {unknown[0]}.")
    joined = openvino.Model(language.get_results(), language.get_sinks(), list(inputs.values()))
    if language.has_rt_info("runtime_options"):
        for name, value in language.get_rt_info("runtime_options").value.items():
            joined.set_rt_info(value, ["runtime_options", name])
    return joined


def _for_stateful(folder: ModelFolder) -> openvino.Model:
    language = openvino.Core().read_model(folder.path / VISION_LANGUAGE_GRAPH)
    name, fix = _STATEFUL_FIXES[folder.config["model_type"]]
    readers = language.input(name).get_target_inputs()
    fixed = fix(language.input(name), language)
    for reader in readers:
        reader.replace_source_output(fixed.output(0))
    return language


def _from_zero(positions: openvino.Output, language: openvino.Model) -> openvino.Node:
    """The pipeline counts the positions of a prompt from 1, and those of its reply from 0."""
    last = op.subtract(op.reduce_sum(language.input("attention_mask"), [1], True), numpy.int64(1))
    excess = op.subtract(op.reduce_max(positions, [1], True), last)
    return op.maximum(op.subtract(positions, excess), numpy.int64(0))


def _for_each_token(mask: openvino.Output, language: openvino.Model) -> openvino.Node:
    """For a prompt without images, the pipeline gives a mask of one token."""
    return op.broadcast(mask, op.gather(op.shape_of(language.input("inputs_embeds")), [0, 1], 0))


# The input that the stateful pipeline fills wrongly, and how to put it right.
_STATEFUL_FIXES = {"gemma3": ("position_ids", _from_zero), "qwen3_vl": ("visual_pos_masks", _for_each_token)}


def _parameter(name: str) -> openvino.Node:
    parameter = op.parameter([-1, -1], numpy.int64, name=name)
    parameter.output(0).set_names({name})
    return parameter


def _replace_input(parameter: openvino.Node, value: openvino.Output) -> None:
    for reader in parameter.output(0).get_target_inputs():
        reader.replace_source_output(value)
