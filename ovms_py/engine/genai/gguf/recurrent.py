"""The layers that keep a state of a fixed size in place of a KV cache.

As with attention, OpenVINO batches a convolution or a delta rule only in the form that exports give it.
"""

from collections.abc import Callable, Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as op

from ovms_py.engine.genai.gguf.block import Block, scalar

_END = np.iinfo(np.int64).max
_SWAP = [0, 2, 1]  # tokens, with channels or heads
_Step = tuple[ov.Node, ov.Node]  # the next state, and a token's output


def short_convolution(block: Block, inputs: ov.Node) -> ov.Node:
    """LFM2's."""
    name = "shortconv.in_proj.weight"
    before, after, values = (block.linear(inputs, name, rows) for rows in np.split(block.rows(name), 3))
    return block.linear(
        after * _convolved(block, before * values, "shortconv.conv.weight"), "shortconv.out_proj.weight"
    )


def gated_delta_net(block: Block, inputs: ov.Node) -> ov.Node:
    """Qwen3.5's linear attention."""
    key_heads, heads = block.setting("ssm.group_count"), block.setting("ssm.time_step_rank")
    key_size, size = block.setting("ssm.state_size"), block.setting("ssm.inner_size") // heads
    mixed = block.part(inputs, "attn_qkv", "attn_qkv_gate", slice(-heads * size))
    gate = block.part(inputs, "attn_gate", "attn_qkv_gate", slice(-heads * size, None))
    rate = op.sigmoid(block.part(inputs, "ssm_beta", "ssm_beta_alpha", slice(heads)))
    decay = block.part(inputs, "ssm_alpha", "ssm_beta_alpha", slice(heads, None))
    mixed = op.swish(_convolved(block, mixed, "ssm_conv1d"))
    query, key, value = op.variadic_split(mixed, -1, [key_heads * key_size] * 2 + [heads * size]).outputs()

    def unit_vectors(values: ov.Output) -> ov.Node:
        shared = op.reshape(values, [0, 0, key_heads, key_size], True)
        each = op.concat([shared] * (heads // key_heads), 2)
        squares = op.reduce_sum(each * each, [-1], True) + scalar(block.setting("attention.layer_norm_rms_epsilon"), 4)
        return op.transpose(each * op.divide(scalar(1, 4), op.sqrt(squares)), [*_SWAP, 3])

    def step(state: ov.Node, query: ov.Node, key: ov.Node, value: ov.Node, decay: ov.Node, rate: ov.Node) -> _Step:
        state, key = state * op.unsqueeze(op.exp(decay), -1), op.unsqueeze(op.squeeze(key, 2), -1)
        change = (op.squeeze(value, 2) - op.reduce_sum(state * key, -2)) * rate
        state += key * op.unsqueeze(change, -2)
        return state, op.reduce_sum(state * op.unsqueeze(op.squeeze(query, 2), -1), -2, True)

    query = unit_vectors(query)
    query /= op.power(op.convert(op.gather(op.shape_of(query), 3, 0), "f32"), scalar(0.5, 0))
    value = op.transpose(op.reshape(value, [0, 0, heads, size], True), [*_SWAP, 3])
    decay = block.values("ssm_a") * op.softplus(decay + block.values("ssm_dt.bias"))
    sequences = [query, unit_vectors(key), value, op.transpose(decay, _SWAP), op.transpose(rate, _SWAP)]
    read = op.transpose(_scanned(block, step, sequences, [heads, key_size, size], like=value), [*_SWAP, 3])
    read = op.reshape(block.norm(read, "ssm_norm"), [0, 0, heads * size], True)
    return block.linear(read * op.swish(gate), "ssm_out")


def mamba(block: Block, inputs: ov.Node) -> ov.Node:
    (channels, size), rank = block.shape("ssm_a"), block.setting("ssm.time_step_rank")
    values, gate = (block.linear(inputs, "ssm_in", rows) for rows in np.split(block.rows("ssm_in"), 2))
    values = op.swish(_convolved(block, values, "ssm_conv1d") + block.values("ssm_conv1d.bias"))
    parts = [block.linear(values, "ssm_x", rows) for rows in np.split(block.rows("ssm_x"), [rank, rank + size])]
    if block.setting("ssm.dt_b_c_rms", False):
        parts = [block.norm(part, None) for part in parts]
    time_step, write, read = op.softplus(block.linear(parts[0], "ssm_dt")), parts[1], parts[2]

    def step(state: ov.Node, time: ov.Node, value: ov.Node, write: ov.Node, read: ov.Node, decay: ov.Node) -> _Step:
        state = state * op.exp(time * decay) + time * value * op.transpose(write, _SWAP)
        return state, op.matmul(state, read, False, False)

    sequences = [op.transpose(each, _SWAP) for each in (time_step, values, write, read)]
    scanned = _scanned(block, step, sequences, [channels, size], block.values("ssm_a"), like=sequences[1])
    return block.linear((op.transpose(scanned, _SWAP) + values * block.values("ssm_d")) * op.swish(gate), "ssm_out")


def _convolved(block: Block, inputs: ov.Node, name: str) -> ov.Node:
    """Each channel with its own last few values."""
    (channels, length), state = block.shape(name), _state_name(block, "conv")
    new = op.transpose(inputs, _SWAP)
    whole = op.concat([block.graph.recall(state, [channels, length]), new], -1)
    block.graph.keep(state, op.slice(whole, [-length], [_END], [1], [2]))
    result = op.group_convolution(whole, block.values(name, [channels, 1, 1, length]), [1], [0], [0], [1])
    start = op.gather(op.shape_of(new), [2], 0) * op.constant([-1], np.int64)
    return op.transpose(op.slice(result, start, [_END], [1], [2]), _SWAP)


def _scanned(
    block: Block,
    step: Callable[..., _Step],
    sequences: Sequence[ov.Node],
    state_shape: Sequence[int],
    *constants: ov.Node,
    like: ov.Node,
) -> ov.Node:
    """Calls `step` for each token, along axis 2 of the sequences. The outputs together have the shape of `like`."""
    name = _state_name(block, "ssm")
    carried = [block.graph.recall(name, state_shape), op.broadcast(np.float32(0), op.shape_of(like))]
    index, slices = op.parameter([], np.int32), []
    for sequence in sequences:
        (shape := ov.PartialShape(sequence.get_output_partial_shape(0)))[2] = 1
        slices.append(op.parameter(shape, np.float32))
    state, outputs, *fixed = (op.parameter(it.get_output_partial_shape(0), np.float32) for it in (*carried, *constants))
    next_state, output = step(state, *slices, *fixed)
    goes_on = op.result(op.constant([True]))
    results = [op.result(next_state), op.result(op.scatter_update(outputs, op.unsqueeze(index, 0), output, 2))]

    tokens = op.convert(op.gather(op.shape_of(like), 2, 0), "i32")
    loop = op.loop(tokens, op.constant(True))
    loop.set_function(ov.Model([goes_on, *results], [index, *slices, state, outputs, *fixed]))
    loop.set_special_body_ports([0, 0])
    for parameter, sequence in zip(slices, sequences, strict=True):
        loop.set_sliced_input(parameter, sequence.output(0), 0, 1, 1, -1, 2)
    for parameter, first, result in zip((state, outputs), carried, results, strict=True):
        loop.set_merged_input(parameter, first.output(0), result.output(0))
    for parameter, constant in zip(fixed, constants, strict=True):
        loop.set_invariant_input(parameter, constant.output(0))
    all_outputs, last_state = (loop.get_iter_value(result.output(0), -1) for result in reversed(results))
    loop.validate_and_infer_types()
    both = op.concat([op.reshape(each, [-1], False) for each in (all_outputs, last_state)], 0)
    cut = op.reduce_prod(op.shape_of(like), [0], True)
    block.graph.keep(name, op.reshape(op.slice(both, cut, [_END], [1], [0]), op.shape_of(carried[0]), False))
    return op.reshape(op.slice(both, [0], cut, [1], [0]), op.shape_of(like), False)


def _state_name(block: Block, kind: str) -> str:
    return f"cache_params.past.{kind}.{block.index}cache_params.present.{kind}.{block.index}"
