"""A real OpenVINO language model that says exactly what a script tells it to.

A *cue*, one rare word in the prompt, picks the script. One attention head looks back at the cue and reads which
script it stands for and where it sits; the distance from there indexes a table of token ids. A prompt without a
cue gets the end-of-turn token.

Positions and ids are integers or single bits throughout: newer CPUs compute floats as bfloat16, which rounds from 257.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
import openvino.opset13 as op

WIDTH = 32  # of the head: the cue's position, then the script's number, one bit a channel
POSITION_BITS = 20


@dataclass(frozen=True)
class Script:
    cue: int  # a token id, which a prompt holds once at most
    lead: int  # how many prompt tokens follow the cue
    reply: Sequence[int]  # the end-of-turn token follows for ever


def build(vocab_size: int, eos: int, scripts: Sequence[Script]) -> ov.Model:
    length = max(script.lead + len(script.reply) for script in scripts) + 1
    table = np.full((len(scripts) + 1, length), eos, np.int64)
    script_of_token = np.zeros(vocab_size, np.int64)
    for number, script in enumerate(scripts, 1):
        script_of_token[script.cue] = number
        table[number, script.lead : script.lead + len(script.reply)] = script.reply

    ids, mask, positions = (
        _input(name, [-1, -1], np.int64) for name in ("input_ids", "attention_mask", "position_ids")
    )
    beams = _input("beam_idx", [-1], np.int32)

    # The head prefers the cue of the latest script, then the first token (which stands for script 0), then the rest.
    number = op.gather(op.constant(script_of_token), ids, 0)
    appeal = op.add(op.multiply(op.convert(number, np.float32), np.float32(2)), op.negative(_is_positive(positions)))
    key = op.multiply(op.unsqueeze(appeal, 2), np.linspace(0.5, 1, WIDTH, dtype=np.float32))
    query = op.add(op.multiply(key, np.float32(1e-3)), np.float32(10))
    value = op.concat([_bits(positions, POSITION_BITS), _bits(number, WIDTH - POSITION_BITS)], 2)
    keys, key_sink = _cached("key", _as_head(key), ids, beams)
    values, value_sink = _cached("value", _as_head(value), ids, beams)
    seen = op.scaled_dot_product_attention(_as_head(query), keys, values, _causal_mask(positions, mask))
    seen = op.reshape(op.transpose(seen, [0, 2, 1, 3]), [0, 0, WIDTH], True)

    set_bits = op.greater(seen, np.float32(0))
    cue_position = _number(set_bits, 0, POSITION_BITS)
    row = op.minimum(_number(set_bits, POSITION_BITS, WIDTH), np.int64(len(scripts)))
    column = op.minimum(op.maximum(op.subtract(positions, cue_position), np.int64(0)), np.int64(length - 1))
    token = op.gather(op.constant(table.ravel()), op.add(op.multiply(row, np.int64(length)), column), 0)

    codes = ((np.arange(vocab_size)[:, None] >> np.arange(WIDTH)) & 1) * 2 - 1
    logits = op.matmul(_bits(token, WIDTH), op.constant(codes.astype(np.float32) * 16), False, True)
    logits.output(0).set_names({"logits"})
    return ov.Model([op.result(logits)], [key_sink, value_sink], [ids, mask, positions, beams], "playback")


def _input(name: str, shape: list[int], dtype: type) -> ov.Node:
    node = op.parameter(shape, dtype)
    node.set_friendly_name(name)
    node.output(0).set_names({name})
    return node


def _is_positive(x: ov.Node) -> ov.Node:
    return op.convert(op.greater(x, np.int64(0)), np.float32)


def _bits(x: ov.Node, count: int) -> ov.Node:
    """[batch, time] integers as [batch, time, count] values of -1 and 1, lowest bit first."""
    masked = op.bitwise_and(op.unsqueeze(op.convert(x, np.int32), 2), 1 << np.arange(count, dtype=np.int32))
    return op.select(op.greater(masked, np.int32(0)), np.float32(1), np.float32(-1))


def _number(set_bits: ov.Node, first: int, last: int) -> ov.Node:
    weights = np.zeros(WIDTH, np.int64)
    weights[first:last] = 1 << np.arange(last - first)
    # Not reduce_sum: on integers, the CPU plugin gets it wrong once it has fused the subtraction that follows.
    return op.gather(op.cum_sum(op.select(set_bits, weights, np.int64(0)), 2), WIDTH - 1, 2)


def _as_head(x: ov.Node) -> ov.Node:
    return op.transpose(op.reshape(x, [0, 0, 1, WIDTH], True), [0, 2, 1, 3])


def _causal_mask(positions: ov.Node, mask: ov.Node) -> ov.Node:
    key_positions = op.subtract(op.cum_sum(mask, 1), np.int64(1))
    hidden = op.greater(op.unsqueeze(key_positions, [1, 2]), op.unsqueeze(positions, [1, 3]))
    return op.multiply(op.convert(hidden, np.float32), np.float32(-1e30))


def _cached(kind: str, new: ov.Node, ids: ov.Node, beams: ov.Node) -> tuple[ov.Node, ov.Node]:
    """The KV-cache pattern that OpenVINO recognises and turns into paged attention."""
    info = ov.op.util.VariableInfo()
    info.variable_id = f"past_key_values.0.{kind}present.0.{kind}"
    info.data_shape, info.data_type = ov.PartialShape([-1, 1, -1, WIDTH]), ov.Type.f32
    variable = ov.op.util.Variable(info)
    shape = op.concat([op.gather(op.shape_of(ids), [0], 0), np.array([1, 0, WIDTH])], 0)
    past = op.read_value(op.broadcast(np.float32(0), shape), variable)
    present = op.concat([op.gather(past, beams, 0), new], 2)
    return present, op.assign(present, variable)
