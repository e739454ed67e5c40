"""Rewrite Whisper so that a window costs about as much as the audio in it.

Whisper always reads 30 seconds, so nine tenths of a spoken command is padding. Cutting that off makes it repeat and
invent words, because it has learnt to rest much of its attention there. But the padding is alike throughout. So the
encoder keeps an even sample of it, and every attention counts a sampled position as often as the positions that it
stands for, by adding the logarithm of that number to its score.

    positions kept:  | audio | margin | .   .   .  the sample  .   .   . | tail |

The layout follows from its length alone, which is how the decoder knows it. A full window keeps every position.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovms_py.engine.genai.rewrites.store import Rewrite
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import DECODER_GRAPH, ENCODER_GRAPH

POSITIONS = 1500  # of a window
_FRAMES = 2  # of the spectrogram, to a position
_MARGIN, _SAMPLE, _TAIL = 48, 64, 8  # positions; the model treats the last few unlike the others
_STEP = 32  # lengths are rounded up to it, since OpenVINO makes and keeps kernels for each length
# Those of base and small, which were measured to lose nothing. That does not follow for another size: tiny leans on a
# few scattered positions, and makes more errors without them.
_WIDTHS = (512, 768)
_MASK = 3  # among an attention's inputs; these attentions have none, or a zero


def _read(folder: ModelFolder) -> list[ov.Model]:
    return [ov.Core().read_model(folder.path / name) for name in (ENCODER_GRAPH, DECODER_GRAPH)]


def _rewritten(folder: ModelFolder) -> dict[str, ov.Model]:
    encoder, decoder = _read(folder)
    rewrite(encoder, decoder)
    return {ENCODER_GRAPH: encoder, DECODER_GRAPH: decoder}


REWRITE = Rewrite("sampled-padding", 1, "a short clip is then several times as fast", _rewritten, optional=True)


def suits(folder: ModelFolder) -> bool:
    """Not if another exporter has spelled the attentions out, or fixed the window's length in some other way."""
    if folder.config.get("d_model") not in _WIDTHS:
        return False
    try:
        encoder, decoder = _read(folder)
        layers = len(_attentions(encoder)), len(_cross_attentions(decoder))
        if layers != (folder.config.get("encoder_layers"), folder.config.get("decoder_layers")):
            return False
        rewrite(encoder, decoder)
    except RuntimeError:
        return False
    states = encoder.output(0), decoder.input("encoder_hidden_states")
    return all(each.get_partial_shape()[1].is_dynamic for each in states)


def rewrite(encoder: ov.Model, decoder: ov.Model) -> None:
    features = encoder.input("input_features").get_node().output(0)
    readers = features.get_target_inputs()
    length = _length(features)
    # The convolutions give the same for all of the padding, so any of its frames will do.
    frames = ops.slice(features, [0], ops.unsqueeze(ops.multiply(length, np.int64(_FRAMES)), 0), [1], [2])
    for reader in readers:
        reader.replace_source_output(frames.output(0))
    for table in _position_tables(encoder):
        table.replace_source_output(ops.gather(table.get_source_output(), _positions(length), -2).output(0))
    for shape in _fixed_shapes(encoder):
        sizes = shape.get_source_output().get_node().data.copy()
        sizes[1] = 0  # as in its input
        shape.replace_source_output(ops.constant(sizes).output(0))
    _weigh(_attentions(encoder), length)
    _weigh(_cross_attentions(decoder), ops.gather(ops.shape_of(decoder.input("encoder_hidden_states")), 1, 0))
    encoder.validate_nodes_and_infer_types()
    decoder.validate_nodes_and_infer_types()


def _length(features: ov.Output) -> ov.Node:
    """How many positions to keep. Padding is the frames at the end that equal the last one."""
    differs = ops.not_equal(features, ops.slice(features, [-1], [POSITIONS * _FRAMES], [1], [2]))
    is_audio = ops.convert(ops.reduce_logical_or(differs, [0, 1]), np.int64)
    audio = ops.reduce_max(ops.multiply(is_audio, np.arange(POSITIONS * _FRAMES) // _FRAMES + 1), [0])
    steps = ops.divide(ops.add(audio, np.int64(_MARGIN + _SAMPLE + _TAIL + _STEP - 1)), np.int64(_STEP))
    return ops.minimum(ops.multiply(steps, np.int64(_STEP)), np.int64(POSITIONS))


def _layout(length: ov.Node) -> tuple[ov.Node, ov.Node, ov.Node]:
    """The index of each kept position, its index from the start of the sample, and how many are left out."""
    index = ops.range(np.int64(0), length, np.int64(1), "i64")
    start = ops.subtract(length, np.int64(_SAMPLE + _TAIL))
    return index, ops.subtract(index, start), ops.subtract(np.int64(POSITIONS), length)


def _positions(length: ov.Node) -> ov.Node:
    """Where in the window each kept position lies. A sampled one is the middle of those that it stands for."""
    index, in_sample, left_out = _layout(length)
    halves = ops.add(ops.multiply(in_sample, np.int64(2)), np.int64(1))
    halves = ops.minimum(ops.maximum(halves, np.int64(0)), np.int64(2 * _SAMPLE))
    return ops.add(index, ops.divide(ops.multiply(halves, left_out), np.int64(2 * _SAMPLE)))


def _weigh(attentions: list[ov.Node], length: ov.Node) -> None:
    _, in_sample, left_out = _layout(length)
    is_sampled = ops.logical_and(ops.greater_equal(in_sample, np.int64(0)), ops.less(in_sample, np.int64(_SAMPLE)))
    count = ops.add(ops.divide(ops.convert(left_out, np.float32), np.float32(_SAMPLE)), np.float32(1))
    bias = ops.reshape(ops.select(is_sampled, ops.log(count), np.float32(0)), [1, 1, 1, -1], special_zero=False)
    for attention in attentions:
        inputs = attention.input_values()
        attention.set_arguments([*inputs[:_MASK], bias.output(0), *inputs[_MASK + 1 :]])


def _attentions(model: ov.Model) -> list[ov.Node]:
    return [node for node in model.get_ops() if node.get_type_name() == "ScaledDotProductAttention"]


def _cross_attentions(decoder: ov.Model) -> list[ov.Node]:
    """GenAI finds them by this name too."""
    return [node for node in _attentions(decoder) if "encoder_attn" in node.friendly_name]


def _position_tables(encoder: ov.Model) -> list[ov.Input]:
    """Where the embeddings of the positions are added."""
    terms = (term for node in encoder.get_ops() if node.get_type_name() == "Add" for term in node.inputs())
    return [term for term in terms if term.get_partial_shape().is_static and POSITIONS in term.get_shape()]


def _fixed_shapes(encoder: ov.Model) -> list[ov.Input]:
    """The exporter writes the window's length into each split and merge of the heads."""
    shapes = (node.input(1) for node in encoder.get_ops() if node.get_type_name() == "Reshape")
    return [
        shape
        for shape in shapes
        if (source := shape.get_source_output().get_node()).get_type_name() == "Constant"
        and source.data.tolist()[1:2] == [POSITIONS]
    ]
