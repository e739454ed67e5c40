"""Rewrite a model with 8-bit weights so that its linear layers multiply in integers.

On a CPU without VNNI, OpenVINO widens 8-bit weights to floats for every matrix product. Given 8-bit activations too,
it has integer kernels that are two to three times as fast: the 1x1 convolution with AVX2, and the product with AVX-512.
There the convolution is no choice, since it computes garbage for five tokens.

Activations are scaled to 8 bits token by token. A few huge channels would drown the others, so both activations and
weights are first rotated by the same Hadamard matrix. That spreads the outliers, leaves the product as it was, and
needs no calibration data.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import NDArray

from ovms_py.engine.genai.devices import Integers
from ovms_py.engine.genai.rewrites.store import Rewrite
from ovms_py.model_files.folder import ModelFolder

Floats = NDArray[np.float32]

SMALLEST_REWRITTEN = 300_000_000  # bytes of weights; a smaller model is quick anyway, and suffers more from rounding
BLOCK = 64  # channels rotated together: more would spread outliers further, but the rotation is done in floats
# Unsigned, with zero at 127. For signed input the kernel would halve the weights and lose their last bit.
_RANGE = np.float32(-1), np.float32(128 / 127)
# Tokens are the image's width. Of the axis orders that get them there and back, OpenVINO runs these two as fast copies.
_CHANNELS_FIRST, _WIDTH_TO_BATCH = [0, 3, 1, 2], [3, 1, 2, 0]


def _rewritten(folder: ModelFolder, *, as_convolutions: bool) -> dict[str, ov.Model]:
    assert folder.graph_file
    model = ov.Core().read_model(folder.graph_file)
    rewrite(model, as_convolutions=as_convolutions)
    return {folder.graph_file.name: model}


_PURPOSE = "this CPU has no VNNI, and is two to three times as fast with 8-bit activations"
REWRITES = {
    Integers.AVX2: Rewrite("int8-activations", 4, _PURPOSE, partial(_rewritten, as_convolutions=True), optional=True),
    Integers.AVX512: Rewrite("int8-products", 1, _PURPOSE, partial(_rewritten, as_convolutions=False), optional=True),
}


def is_wanted(folder: ModelFolder, properties: Mapping[str, Any]) -> bool:
    """Not for a small model, nor after either of OpenVINO's ways to turn off the quantising of activations."""
    group, mode = properties.get("DYNAMIC_QUANTIZATION_GROUP_SIZE"), properties.get("EXECUTION_MODE_HINT")
    is_large = folder.graph_file is not None and folder.graph.weights_bytes >= SMALLEST_REWRITTEN
    return is_large and str(group) != "0" and mode != "ACCURACY"


def suits_folder(folder: ModelFolder) -> bool:
    return suits(ov.Core().read_model(folder.graph_file))


def suits(model: ov.Model) -> bool:
    """Not if most of its weights are narrower or wider than 8 bits: their width is the user's choice."""
    products = _products(model)
    return sum(map(_is_8_bit_linear, products)) > len(products) * 3 / 4


def rewrite(model: ov.Model, *, as_convolutions: bool) -> None:
    readers: dict[ov.Output, list[ov.Node]] = {}  # query, key and value share one input, and so one product
    for layer in filter(_is_8_bit_linear, _products(model)):
        readers.setdefault(layer.input_value(0), []).append(layer)
    for layers in readers.values():
        _replace_together(layers, _convolve if as_convolutions else _multiply)
    # In a model with integer layers, OpenVINO would widen the whole table to floats, and with it a head that shares it.
    for lookup in filter(_is_8_bit_embedding, model.get_ops()):
        lookup.output(0).replace(_decompress_rows(lookup.input_value(0).get_node(), lookup.input_value(1)).output(0))
    model.validate_nodes_and_infer_types()


def _products(model: ov.Model) -> list[ov.Node]:
    """All but the last, which gives the logits: GenAI looks for that one, to run it on the sampled tokens only."""
    return [node for node in model.get_ordered_ops() if node.get_type_name() == "MatMul"][:-1]


def _replace_together(layers: list[ov.Node], product: Callable[[ov.Node, Floats], ov.Node]) -> None:
    activations, token_scales = _scaled_by_token(layers[0].input_value(0))
    weights = [_evaluate(layer.input_value(1).get_node()) for layer in layers]
    widths = [len(rows) for rows in weights]
    shape = ops.multiply(ops.shape_of(token_scales), np.array([1, 1, sum(widths)]))
    rows = ops.reshape(product(activations, np.concatenate(weights)), shape, special_zero=False)
    result = ops.multiply(rows, token_scales)
    parts = ops.variadic_split(result, 2, widths) if len(layers) > 1 else result
    for layer, part in zip(layers, parts.outputs(), strict=True):
        layer.output(0).replace(part)


def _is_8_bit_embedding(lookup: ov.Node) -> bool:
    return (
        lookup.get_type_name() == "Gather"
        and lookup.get_element_type() == ov.Type.f32
        and _stored_type(table := lookup.input_value(0).get_node()) in (ov.Type.i8, ov.Type.u8)
        and _is_scaled_by_row(table, table.get_output_shape(0)[0])
        and not _evaluate(lookup.input_value(2).get_node()).any()  # its axis
    )


def _is_scaled_by_row(node: ov.Node, rows: int) -> bool:
    shape = node.get_output_shape(0)
    inputs = [value.get_node() for value in node.input_values()]
    has_rows = len(shape) == 2 and shape[0] == rows and node.get_type_name() != "Reshape"
    return has_rows and all(_is_scaled_by_row(each, rows) for each in inputs)


def _decompress_rows(table: ov.Node, ids: ov.Output) -> ov.Node:
    inputs = [_decompress_rows(value.get_node(), ids) for value in table.input_values()]
    match table.get_type_name():
        case "Constant":
            return ops.convert(ops.gather(table, ids, 0), np.float32)
        case "Subtract":
            return ops.subtract(*inputs)
        case "Multiply":
            return ops.multiply(*inputs)
        case _:
            return inputs[0]


def _multiply(activations: ov.Node, weights: Floats) -> ov.Node:
    return ops.matmul(_rounded(activations), _quantize_weights(weights, weights.shape), False, True)


def _convolve(activations: ov.Node, weights: Floats) -> ov.Node:
    """Over an image with a pixel for each token."""
    outputs, channels = weights.shape
    pixels = ops.reshape(activations, [1, 1, -1, channels], special_zero=False)
    image = _rounded(ops.transpose(pixels, _CHANNELS_FIRST))
    kernel = _quantize_weights(weights, (outputs, channels, 1, 1))
    product = ops.convolution(image, kernel, strides=[1, 1], pads_begin=[0, 0], pads_end=[0, 0], dilations=[1, 1])
    return ops.transpose(product, _WIDTH_TO_BATCH)


def _rounded(activations: ov.Node) -> ov.Node:
    return ops.fake_quantize(activations, *_RANGE, *_RANGE, 256)


def _is_8_bit_linear(product: ov.Node) -> bool:
    source, weights = product.input_value(0), product.input_value(1)
    return (
        product.get_attributes() == {"transpose_a": False, "transpose_b": True}
        and source.get_element_type() == ov.Type.f32
        and source.get_partial_shape().rank == 3
        and weights.get_partial_shape().is_static
        and len(weights.get_shape()) == 2
        and weights.get_shape()[1] % BLOCK == 0
        and _stored_type(weights.get_node()) in (ov.Type.i8, ov.Type.u8)
    )


def _stored_type(node: ov.Node) -> ov.Type | None:
    """The type of the constant that `node` decompresses, or None if it computes anything else."""
    if node.get_type_name() == "Constant":
        return node.get_element_type()
    if node.get_type_name() not in ("Convert", "Subtract", "Multiply", "Reshape"):
        return None
    types = [_stored_type(value.get_node()) for value in node.input_values()]
    return None if any(stored is None for stored in types) else types[0]


def _evaluate(node: ov.Node) -> Floats:
    if node.get_type_name() == "Constant":
        # numpy has no bfloat16, so only OpenVINO can widen that.
        is_bfloat = node.get_element_type() == ov.Type.bf16
        return np.asarray(node.get_data(dtype=np.float32, copy=True) if is_bfloat else node.data, np.float32)
    first, *others = (_evaluate(value.get_node()) for value in node.input_values())
    match node.get_type_name():
        case "Subtract":
            return first - others[0]
        case "Multiply":
            return first * others[0]
        case _:
            return first.reshape(tuple(node.get_output_shape(0)))


@cache
def _hadamard() -> Floats:
    """Orthonormal and symmetric, so it is its own inverse."""
    matrix = np.ones((1, 1))
    while len(matrix) < BLOCK:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.asarray(matrix / np.sqrt(BLOCK), np.float32)


def _scaled_by_token(source: ov.Output) -> tuple[ov.Node, ov.Node]:
    """[batch, tokens, channels], rotated and then scaled to between -1 and 1, and each token's scale."""
    channels = source.get_partial_shape()[2].get_length()
    blocks = ops.reshape(source, [0, 0, channels // BLOCK, BLOCK], special_zero=True)
    rotated = ops.reshape(ops.matmul(blocks, _hadamard(), False, True), [0, 0, channels], special_zero=True)
    scales = ops.maximum(ops.reduce_max(ops.abs(rotated), [2], keep_dims=True), np.float32(1e-12))
    return ops.divide(rotated, scales), scales


def _quantize_weights(weights: Floats, shape: tuple[int, ...]) -> ov.Node:
    rotated = (weights.reshape(-1, BLOCK) @ _hadamard()).reshape(shape)
    # Neighbouring products are added in 16 bits, and clip. With activations up to 255, two weights may add up to 128.
    pairs = rotated[:, 0::2] + rotated[:, 1::2]
    scales = np.maximum(_peaks(rotated), _peaks(pairs)) / np.float32(127)
    rotated /= scales
    integers = np.rint(rotated, out=rotated).astype(np.int8)
    return ops.multiply(ops.convert(ops.constant(integers), np.float32), scales)


def _peaks(rows: Floats) -> Floats:
    peaks: Floats = np.abs(rows).max(axis=1, keepdims=True, initial=1e-12)
    return peaks
