"""A layer's feed-forward network: a dense one, or a mixture of experts."""

from collections.abc import Callable

import numpy as np
import openvino as ov
import openvino.opset13 as op
from openvino.opset17 import grouped_matmul

from ovms_py.engine.genai.gguf.block import Block, scalar, scaled
from ovms_py.engine.genai.gguf.weights import Rows, Unservable

_SOFTMAX, _SIGMOID = 1, 2  # expert_gating_func
_CLAMP, _SHARPNESS = 7.0, 1.702  # gpt-oss's


def feed_forward(block: Block, inputs: ov.Node, normed: ov.Node) -> ov.Node:
    if not block.has("ffn_gate_inp"):
        return _dense(block, normed)
    if block.has("pre_ffw_norm_2"):  # Gemma 4 has both, each between norms of its own
        routed = block.norm(inputs, None) * block.values("ffn_gate_inp.scale", [1, 1, -1])
        routed = scaled(routed, block.setting("embedding_length") ** -0.5)
        mixed = _experts(block, block.norm(inputs, "pre_ffw_norm_2"), routed)
        return block.norm(_dense(block, normed), "post_ffw_norm_1") + block.norm(mixed, "post_ffw_norm_2")
    mixed = _experts(block, normed, normed)
    if not block.has("ffn_up_shexp"):
        return mixed
    shared = _dense(block, normed, "_shexp")
    if block.has("ffn_gate_inp_shexp"):
        shared *= op.sigmoid(op.matmul(normed, block.values("ffn_gate_inp_shexp", [1, -1]), False, True))
    return mixed + shared


def activated(block: Block, values: ov.Node) -> ov.Node:
    match block.architecture.activation:
        case "silu":
            return op.swish(values)
        case "gelu":
            return op.gelu(values, "TANH")
        case "exact_gelu":
            return op.gelu(values, "ERF")
        case "squared_relu":
            return op.power(op.relu(values), scalar(2))
        case "clamped_silu":
            return op.swish(op.minimum(values, scalar(_CLAMP, 0)), scalar(_SHARPNESS, 0))


def _dense(block: Block, inputs: ov.Node, suffix: str = "") -> ov.Node:
    return _network(block, inputs, block.linear, suffix)


def _network(block: Block, inputs: ov.Node, linear: Callable[[ov.Node, str, Rows], ov.Node], suffix: str) -> ov.Node:
    gate, up, down = (f"ffn_{part}{suffix}" for part in ("gate", "up", "down"))
    if not block.architecture.is_gated:
        return linear(activated(block, linear(inputs, up, None)), down, None)
    if block.has(gate):
        gates, values = linear(inputs, gate, None), linear(inputs, up, None)
    else:  # one matrix has both
        both = up if block.has(up) else f"ffn_gate_up{suffix}"
        gates, values = (linear(inputs, both, rows) for rows in np.split(block.rows(both), 2))
    if block.architecture.activation == "clamped_silu":
        values = op.clamp(values, -_CLAMP, _CLAMP) + scalar(1, 0)
    return linear(activated(block, gates) * values, down, None)


def _experts(block: Block, inputs: ov.Node, routed: ov.Node) -> ov.Node:
    """Each token is copied for each of its experts, and the copies are multiplied in groups, one for each expert."""
    (count, width), used = block.shape("ffn_gate_inp"), block.setting("expert_used_count")
    chosen, shares = _route(block, op.reshape(block.linear(routed, "ffn_gate_inp"), [-1, count], False), used)
    is_chosen = op.equal(op.constant(np.arange(count, dtype=np.int32)[:, None]), op.reshape(chosen, [1, -1], False))
    pairs = op.non_zero(is_chosen, "i32")  # in the order of the experts
    experts, order = op.gather(pairs, 0, 0), op.gather(pairs, 1, 0)
    ends = op.cum_sum(op.reduce_sum(op.convert(is_chosen, "i32"), 1), 0)

    def linear(copies: ov.Node, name: str, rows: Rows) -> ov.Node:
        product = grouped_matmul(copies, block.matrix(name, rows), ends)
        if block.has(f"{name}.scale"):
            product *= op.gather(block.values(f"{name}.scale", [count, 1]), experts, 0)
        if block.has(f"{name}.bias") and rows is None:
            product += op.gather(block.values(f"{name}.bias"), experts, 0)
        return product

    copies = op.gather(op.reshape(inputs, [-1, width], False), order / op.constant(used, np.int32), 0)
    results = _network(block, copies, linear, "_exps")
    by_token = op.reshape(op.scatter_update(results, order, results, 0), [-1, used, width], False)
    return op.reshape(op.reduce_sum(by_token * op.unsqueeze(shares, 2), 1), op.shape_of(inputs), False)


def _route(block: Block, logits: ov.Node, used: int) -> tuple[ov.Node, ov.Node]:
    """Each token's experts, and their shares of its result."""
    if (function := block.setting("expert_gating_func", _SOFTMAX)) not in (_SOFTMAX, _SIGMOID):
        raise Unservable(f"chooses its experts by the unknown function {function}")
    scores = op.softmax(logits, 1) if function == _SOFTMAX else op.sigmoid(logits)
    ranked = scores + block.values("exp_probs_b.bias") if block.has("exp_probs_b.bias") else scores
    chosen = op.topk(ranked, used, 1, "max", "value").output(1)
    shares = op.gather_elements(scores, chosen, 1)
    if block.architecture.norms_shares:
        shares /= op.reduce_sum(shares, [1], True)
    return chosen, scaled(shares, block.setting("expert_weights_scale", 1))
