"""A language model's graph, from the header of its GGUF file."""

import math
from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset13 as op

from ovms_py.engine.genai.gguf import recurrent
from ovms_py.engine.genai.gguf.attention import Attention
from ovms_py.engine.genai.gguf.block import Block, Graph, scaled, soft_capped
from ovms_py.engine.genai.gguf.feed_forward import activated, feed_forward
from ovms_py.engine.genai.gguf.weights import Unservable, Weights
from ovms_py.model_files.gguf import FLOAT_TYPES, Header


def build(headers: Sequence[Header]) -> tuple[ov.Model, Weights]:
    """Raises Unservable for a tensor or a setting that has no place in the graph, so that none is ignored."""
    graph = Graph(headers)
    try:
        logits = _logits(Block(graph))
        logits.output(0).set_names({"logits"})
        inputs = [graph.ids, graph.mask, graph.positions, graph.beams, *graph.weights.stand_ins]
        model = ov.Model([op.result(logits)], graph.sinks, inputs)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise Unservable("has tensors that do not fit the sizes in its header") from error
    if graph.weights.unused:
        raise Unservable(f"has the tensor {min(graph.weights.unused)!r}, whose use is unknown")
    if ignored := headers[0].unusual_settings() - graph.read_settings:
        raise Unservable(f"has the setting {min(ignored)}, which is not supported for {headers[0].architecture}")
    model.set_rt_info("8.0", ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])  # against overflow in a GPU's 16 bits
    if all(tensor.kind in FLOAT_TYPES for header in headers for tensor in header.tensors.values()):
        model.set_rt_info("f16", ["runtime_options", "KV_CACHE_PRECISION"])
    return model, graph.weights


def _logits(model: Block) -> ov.Node:
    graph, architecture, attention = model.graph, model.architecture, Attention(model)
    table, ids = model.matrix("token_embd"), op.convert(graph.ids, "i32")
    states = op.gather(table, ids, 0)
    if architecture.scales_embeddings:
        states = scaled(states, math.sqrt(model.setting("embedding_length")))
    states = scaled(states, _given_scale(model, "embedding_scale"))
    if architecture.positions == "learned":
        states += op.gather(model.matrix("position_embd"), graph.positions, 0)
    if model.has("token_embd_norm") and architecture.output_norm != "token_embd_norm":
        states = model.norm(states, "token_embd_norm")

    count = model.setting("block_count") - model.setting("nextn_predict_layers", 0)  # those after only draft tokens
    if not 0 < count <= len(graph.weights.unused):
        raise Unservable(f"lacks the tensors of its {count} layers")
    for index, own_inputs in enumerate(_layer_embeddings(model, ids, states, count)):
        states = _layer(Block(graph, index), attention, states, own_inputs)
    drafting = tuple(f"blk.{count + at}." for at in range(min(model.setting("block_count") - count, count)))
    graph.weights.unused = {name for name in graph.weights.unused if not name.startswith(drafting)}

    # The engine looks for this product, to compute it only for the tokens that it samples.
    states = scaled(model.norm(states, architecture.output_norm), 1 / _given_scale(model, "logit_scale"))
    logits = op.matmul(states, model.matrix("output") if model.has("output") else table, False, True)
    cap = model.setting("final_logit_softcapping", 0)
    return soft_capped(logits, cap) if cap else logits


def _layer(block: Block, attention: Attention, states: ov.Node, own_inputs: ov.Output | None) -> ov.Node:
    architecture, scale, inputs = block.architecture, _given_scale(block, "residual_scale"), states
    has_own_norm = block.has(architecture.ffn_norm)
    if block.has("attn_norm") or not architecture.may_skip_parts:
        normed = block.norm(inputs, "attn_norm")
        mixed = _mix_tokens(block, attention, block.norm(inputs, "attn_norm_2") if block.has("attn_norm_2") else normed)
        if block.has("post_attention_norm") and architecture.ffn_norm != "post_attention_norm":
            mixed = block.norm(mixed, "post_attention_norm")
        states = states + scaled(mixed, scale)
    if has_own_norm or not architecture.may_skip_parts:
        if has_own_norm or not architecture.may_be_parallel:
            normed = block.norm(states, architecture.ffn_norm)
        fed = feed_forward(block, states, normed)
        states = states + scaled(block.norm(fed, "post_ffw_norm") if block.has("post_ffw_norm") else fed, scale)
    if own_inputs is not None:
        gated = op.multiply(activated(block, block.linear(states, "inp_gate")), own_inputs)
        states = states + block.norm(block.linear(gated, "proj"), "post_norm")
    return states * block.values("layer_output_scale") if block.has("layer_output_scale") else states


def _mix_tokens(block: Block, attention: Attention, inputs: ov.Node) -> ov.Node:
    if block.has("shortconv.conv.weight"):
        return recurrent.short_convolution(block, inputs)
    if block.has("ssm_norm"):
        return recurrent.gated_delta_net(block, inputs)
    if block.has("ssm_x"):
        return recurrent.mamba(block, inputs)
    if block.architecture.may_skip_parts and not block.setting("attention.head_count_kv", 1):
        return block.linear(inputs, "attn_output")
    return attention(block, inputs)


def _layer_embeddings(model: Block, ids: ov.Node, embeddings: ov.Node, layers: int) -> Sequence[ov.Output | None]:
    """Gemma 4 gives each layer a small embedding of its own."""
    if not model.has("per_layer_token_embd"):
        return [None] * layers
    [size] = model.shape("per_layer_proj_norm")
    projected = scaled(model.linear(embeddings, "per_layer_model_proj"), model.setting("embedding_length") ** -0.5)
    projected = model.norm(op.reshape(projected, [0, 0, layers, size], True), "per_layer_proj_norm")
    looked_up = scaled(op.gather(model.matrix("per_layer_token_embd"), ids, 0), math.sqrt(size))
    both = scaled(op.reshape(projected, [0, 0, layers * size], True) + looked_up, math.sqrt(0.5))
    return list(op.split(both, np.int64(2), layers).outputs())


def _given_scale(block: Block, key: str) -> float:
    return float(block.architecture.reads_scales and block.setting(key, 0)) or 1.0
