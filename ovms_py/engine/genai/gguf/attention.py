"""Attention over a KV cache.

For batching, OpenVINO replaces it with paged attention. It finds the cache, a sliding window and ALiBi's slopes by
the exact operations that exports use for them, so some operations here do nothing but keep that form.
"""

import math

import numpy as np
import openvino as ov
import openvino.opset13 as op
from openvino.utils.node_factory import NodeFactory

from ovms_py.engine.genai.gguf.block import Block, scalar, scaled, soft_capped
from ovms_py.engine.genai.gguf.rope import Rope
from ovms_py.engine.genai.gguf.weights import Unservable

_SWAP_TOKENS_AND_HEADS = [0, 2, 1, 3]
_HIDDEN = np.float32(-65504)  # the lowest 16-bit float


class Attention:
    """It keeps what the layers share."""

    def __init__(self, model: Block) -> None:
        self._model, self._graph, self._architecture = model, model.graph, model.architecture
        self._ropes: dict[bool, Rope] = {}
        self._masks: dict[int, ov.Node] = {}
        self._last_caches: dict[int, tuple[ov.Node, ov.Node]] = {}  # by the window
        self._caches = 0

    def __call__(self, block: Block, inputs: ov.Node) -> ov.Node:
        heads, window = block.setting("attention.head_count"), _window(block)
        kv_heads = block.setting("attention.head_count_kv", heads)
        size = block.setting("attention.key_length", block.setting("embedding_length") // heads)
        size = block.setting("attention.key_length_swa", size) if window else size
        sources = _projections(block, heads * size * (1 + self._architecture.gates_attention), kv_heads * size)
        gate = None
        if self._architecture.gates_attention:  # each head's query is followed by its gate
            name, rows = sources["q"]
            queries, gates = rows.reshape(heads, 2, size).swapaxes(0, 1).reshape(2, -1)
            sources["q"], gate = (name, queries), op.sigmoid(block.linear(inputs, name, gates))
        rope = self._rope(block, size, window)

        def project(part: str, count: int) -> ov.Node:
            name, rows = sources[part]
            if rope and part != "v" and self._architecture.positions == "rope_in_pairs":
                rows = rope.halves_from_pairs(rows)
            values, norm = block.linear(inputs, name, rows), f"attn_{part}_norm"
            has_norm = block.has(norm) and self._architecture.positions != "rope_in_pairs"
            if norms_all := has_norm and block.shape(norm) == (len(rows),):
                values = block.norm(values, norm)
            values = op.reshape(values, [0, 0, count, len(rows) // count], True)
            if (has_norm and not norms_all) or (part == "v" and self._architecture.norms_values):
                values = block.norm(values, norm if has_norm else None)
            values = op.transpose(values, _SWAP_TOKENS_AND_HEADS)
            return rope.rotate(values) if rope and part != "v" else values

        if block.index < block.setting("block_count") - block.setting("attention.shared_kv_layers", 0):
            key, value = (self._cached(kind, project(kind[0], kv_heads), heads) for kind in ("key", "value"))
            self._last_caches[window], self._caches = (key, value), self._caches + 1
        else:  # it reads the cache of the last layer like it
            self._graph.weights.unused -= {f"blk.{block.index}.attn_{it}.weight" for it in ("k", "v", "k_norm")}
        mixed = self._attend(block, self._sharpened(block, project("q", heads)), window, _scale(block, heads, size))
        mixed = op.reshape(op.transpose(mixed, _SWAP_TOKENS_AND_HEADS), [0, 0, block.shape("attn_output")[1]], True)
        return block.linear(mixed if gate is None else mixed * gate, "attn_output")

    def _rope(self, block: Block, size: int, window: int) -> Rope | None:
        period = self._architecture.rope_period
        if not self._architecture.positions.startswith("rope") or (period and (block.index + 1) % period == 0):
            return None
        if not block.setting("attention.rope_pattern", True):
            return None
        if self._architecture.reads_scales and not block.setting("rope.scaling.finetuned", True):  # Granite's switch
            return None
        if bool(window) not in self._ropes:
            self._ropes[bool(window)] = Rope(self._model, size, has_window=bool(window))
        return self._ropes[bool(window)]

    def _cached(self, kind: str, new: ov.Node, heads: int) -> ov.Node:
        """All tokens' keys or values, with each head repeated for the queries that share it."""
        shape, name = new.get_output_partial_shape(0), f"{self._caches}.{kind}"
        count, size, name = shape[1].get_length(), shape[3].get_length(), f"past_key_values.{name}present.{name}"
        self._graph.keep(name, whole := op.concat([self._graph.recall(name, [count, -1, size]), new], -2))
        if count == heads:
            return whole
        repeated = op.broadcast(op.unsqueeze(whole, 2), [1, 1, heads // count, 1, 1], broadcast_spec="BIDIRECTIONAL")
        return op.reshape(repeated, [0, heads, -1, size], True)

    def _sharpened(self, block: Block, query: ov.Node) -> ov.Node:
        """Mistral 3 lengthens the queries beyond the context that it was first trained on."""
        if not (weight := block.setting("attention.temperature_scale", 0)):
            return query
        contexts = self._graph.positions / op.constant(block.setting("rope.scaling.original_context_length"), np.int64)
        one, contexts = scalar(1, 4), op.convert(op.unsqueeze(contexts, [1, 3]), "f32")
        return query * (scaled(op.log(contexts + one), weight) + one)

    def _attend(self, block: Block, query: ov.Node, window: int, scale: float) -> ov.Node:
        if window not in self._masks:
            self._masks[window] = self._mask(block, window)
        (key, value), mask = self._last_caches[window], self._masks[window]
        if cap := block.setting("attn_logit_softcapping", 0):  # no fused attention has this
            scores = soft_capped(scaled(op.matmul(query, key, False, True), scale), cap)
            return op.matmul(op.softmax(scores + mask, -1), value, False, False)
        inputs = [query, key, value, mask, scalar(scale, 0)]
        if block.has("attn_sinks"):
            inputs.append(block.values("attn_sinks", [1, -1, 1, 1]))
        return NodeFactory("opset13").create("ScaledDotProductAttention", inputs, {"causal": False})

    def _mask(self, block: Block, window: int) -> ov.Node:
        """What is added to the scores."""
        total, new = (op.gather(op.shape_of(it), 1, 0) for it in (self._graph.mask, self._graph.ids))
        keys = op.unsqueeze(op.range(np.int64(0), total, np.int64(1), "i64"), [0, 1, 2])
        queries = op.unsqueeze(op.range(total - new, total, np.int64(1), "i64"), [0, 1, 3])
        is_earlier = op.less_equal(keys, queries)
        is_real = op.convert(op.unsqueeze(self._graph.mask, [1, 2]), "boolean")
        if self._architecture.positions == "alibi":
            bias = op.constant(_slopes(block.setting("attention.head_count"))) * op.convert(keys, "f32")
            for _ in range(2):
                bias = op.reshape(bias, [0, 0, 0, -1], True)
            return op.select(op.logical_not(op.logical_and(is_earlier, is_real)), _HIDDEN, bias)
        if not window:
            return op.select(op.logical_and(is_earlier, is_real), np.float32(0), _HIDDEN)
        true, is_near = op.constant(True), op.greater(keys, queries + op.constant(-window, np.int64))
        is_seen = op.bitwise_and(
            op.bitwise_and(true, op.bitwise_and(op.bitwise_and(true, is_near), is_earlier)), is_real
        )
        return op.select(op.broadcast(is_seen, [1, 1, 1, 1], broadcast_spec="BIDIRECTIONAL"), np.float32(0), _HIDDEN)


def _projections(block: Block, queries: int, keys: int) -> dict[str, tuple[str, np.ndarray]]:
    """The matrix and its rows, for the queries, keys and values. Without a matrix of their own, values are as keys."""
    if block.has("attn_qkv"):
        if block.shape("attn_qkv")[0] <= queries + keys:
            raise Unservable(f"has {block.shape('attn_qkv')[0]} rows of attention, too few for the heads in its header")
        rows = np.split(block.rows("attn_qkv"), [queries, queries + keys])
        return {part: ("attn_qkv", its) for part, its in zip("qkv", rows, strict=True)}
    names = {"q": "attn_q", "k": "attn_k", "v": "attn_v"}
    if block.architecture.norms_values and not block.has("attn_v"):
        names["v"] = "attn_k"
    if block.shape("attn_q")[0] != queries:
        raise Unservable(f"has {block.shape('attn_q')[0]} rows of queries, where its header makes {queries}")
    return {part: (name, block.rows(name) if block.has(name) else np.arange(0)) for part, name in names.items()}


def _window(block: Block) -> int:
    """How many tokens this layer sees, or 0 for all."""
    if (period := block.architecture.window_period) is None:
        return 0
    pattern = block.setting("attention.sliding_window_pattern", period)  # a period, or a flag for each layer
    slides = pattern if isinstance(pattern, bool) else not pattern or (block.index + 1) % pattern != 0
    return int(block.setting("attention.sliding_window", 0)) if slides else 0


def _scale(block: Block, heads: int, size: int) -> float:
    architecture = block.architecture
    if architecture.reads_scales and (given := block.setting("attention.scale", 0)):
        return float(given)
    if block.setting("block_count") == architecture.layers_of_27b:
        size = block.setting("embedding_length") // heads
    return architecture.attention_scale or 1 / math.sqrt(size)


def _slopes(heads: int) -> np.ndarray:
    """ALiBi's. The heads beyond a power of two take every other slope of the next power's."""
    power = 2 ** int(math.log2(heads))
    exponents = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5]) * -8 / power
    return np.asarray(2.0**exponents, np.float32).reshape(1, heads, 1, 1)
