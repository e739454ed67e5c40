"""Changes to the language model of a vision-language export, which reads embeddings and not ids."""

from pathlib import Path

import numpy
import openvino
import openvino.opset15 as op

from ovms_py.errors import SetupError
from ovms_py.text_files import read_json
from ovms_py.weights import VISION_LANGUAGE_GRAPH

_TABLES = {"inputs_embeds": "text_embeddings", "per_layer_inputs": "text_embeddings_per_layer"}
_TEXT_INPUTS = {"input_ids", "attention_mask", "position_ids", "beam_idx"}


def for_text(folder: Path) -> openvino.Model:
    """Joined with its tables of embeddings, as an ordinary language model."""
    core, config = openvino.Core(), read_json(folder / "config.json")
    language = core.read_model(folder / VISION_LANGUAGE_GRAPH)
    inputs = {node.output(0).any_name: node for node in language.get_parameters()}
    ids = inputs.setdefault("input_ids", _parameter("input_ids"))
    for name in _TABLES.keys() & inputs.keys():
        table = core.read_model(folder / f"openvino_{_TABLES[name]}_model.xml")
        _feed(table.get_parameters()[0], ids.output(0))
        embeddings = table.get_results()[0].input_value(0)
        embeddings.set_names(set())
        if scale := config.get("scale_emb"):
            embeddings = op.multiply(embeddings, numpy.float32(scale)).output(0)
        _feed(inputs.pop(name), embeddings)
    for name in {"token_type_ids", "visual_pos_masks"} & inputs.keys():
        zero = op.constant(0, inputs[name].get_element_type())
        _feed(inputs.pop(name), op.broadcast(zero, op.shape_of(ids)).output(0))
    if features := inputs.pop("deepstack_visual_embeds", None):
        layers = len(config["vision_config"]["deepstack_visual_indexes"])
        _feed(features, op.constant(numpy.zeros((layers, 1, features.partial_shape[2].get_length()), "f4")).output(0))
    if (axes := inputs.get("position_ids")) and len(axes.partial_shape) == 3:  # Qwen's, which are all alike for text
        flat = inputs["position_ids"] = _parameter("position_ids")
        _feed(axes, op.concat([op.unsqueeze(flat, 0)] * axes.partial_shape[0].get_length(), 0).output(0))
    if unknown := sorted(inputs.keys() - _TEXT_INPUTS):
        raise SetupError(f"{folder}: its language model cannot be served, as it needs the input {unknown[0]}.")
    joined = openvino.Model(language.get_results(), language.get_sinks(), list(inputs.values()))
    if language.has_rt_info("runtime_options"):
        for name, value in language.get_rt_info("runtime_options").value.items():
            joined.set_rt_info(value, ["runtime_options", name])
    return joined


def for_stateful(folder: Path) -> openvino.Model:
    """Of an architecture in STATEFUL_MENDS."""
    language = openvino.Core().read_model(folder / VISION_LANGUAGE_GRAPH)
    name, mend = STATEFUL_MENDS[read_json(folder / "config.json")["model_type"]]
    readers = language.input(name).get_target_inputs()
    mended = mend(language.input(name), language)
    for reader in readers:
        reader.replace_source_output(mended.output(0))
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
STATEFUL_MENDS = {"gemma3": ("position_ids", _from_zero), "qwen3_vl": ("visual_pos_masks", _for_each_token)}


def _parameter(name: str) -> openvino.Node:
    parameter = op.parameter([-1, -1], numpy.int64, name=name)
    parameter.output(0).set_names({name})
    return parameter


def _feed(parameter: openvino.Node, value: openvino.Output) -> None:
    for reader in parameter.output(0).get_target_inputs():
        reader.replace_source_output(value)
