"""Miniature GGUF models with random weights."""

import struct

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from scripts.support.gguf_miniatures import TOKENIZER, TOKENS, add_keys, finish

WIDTH, HEADS, KV_HEADS, LAYERS = 256, 4, 2, 2  # the width of a K-quant's block


def write(
    folder, architecture="llama", *, types=None, keys=None, vectors=None, head=64, tensors_a_part=0, name="model"
):
    """Gives the file, or its first part.

    A matrix is Q8_0, unless `types` has part of its name. `keys` change the header, where None leaves one out.
    `vectors` gives the length of each further tensor by its name, in which {} stands for each layer.
    """
    folder.mkdir(exist_ok=True)
    out = gguf.GGUFWriter(folder / f"{name}.gguf", architecture, split_max_tensors=tensors_a_part)
    add_keys(out, {key.format(architecture): it for key, it in (_keys(head) | (keys or {})).items() if it is not None})
    random = np.random.default_rng(0)
    for pattern, shape in (_shapes(head) | {each: (size,) for each, size in (vectors or {}).items()}).items():
        for tensor in dict.fromkeys(pattern.format(layer) for layer in range(LAYERS)):
            if len(shape) == 1:
                out.add_tensor(tensor, random.normal(1, 0.5, shape).astype(np.float32))
            else:
                kind = Type[next((kind for part, kind in (types or {}).items() if part in tensor), "Q8_0")]
                out.add_tensor(tensor, random_matrix(random, shape, kind), raw_dtype=kind)
    finish(out)
    return min(folder.glob(f"{name}*.gguf"))


def _keys(head):
    return {
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q8_0),
        "{}.block_count": LAYERS,
        "{}.context_length": 512,
        "{}.embedding_length": WIDTH,
        "{}.feed_forward_length": WIDTH,
        "{}.attention.head_count": HEADS,
        "{}.attention.head_count_kv": KV_HEADS,
        "{}.attention.key_length": head,
        "{}.attention.layer_norm_rms_epsilon": 1e-5,
        "{}.rope.dimension_count": head,
        "{}.rope.freq_base": 5000.0,
        **TOKENIZER,
    }


def _shapes(head):
    return {
        "token_embd.weight": (len(TOKENS), WIDTH),
        "output.weight": (len(TOKENS), WIDTH),
        "output_norm.weight": (WIDTH,),
        "blk.{}.attn_norm.weight": (WIDTH,),
        "blk.{}.ffn_norm.weight": (WIDTH,),
        "blk.{}.attn_q.weight": (HEADS * head, WIDTH),
        "blk.{}.attn_k.weight": (KV_HEADS * head, WIDTH),
        "blk.{}.attn_v.weight": (KV_HEADS * head, WIDTH),
        "blk.{}.attn_output.weight": (WIDTH, HEADS * head),
        **{f"blk.{{}}.ffn_{part}.weight": (WIDTH, WIDTH) for part in ("gate", "up", "down")},
    }


def random_matrix(random, shape, kind):
    """The package cannot make most types. Any bytes will do for a block, if they stand for small weights."""
    if kind.name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1"):
        return gguf.quantize(random.normal(0, 0.08, shape).astype(np.float32), kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (4000, size), np.uint8)
    if kind == Type.NVFP4:  # it has four scales
        blocks[:, :4] %= 32
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks.reshape(1, -1), kind).reshape(len(blocks), -1)).max(axis=1)
    return random.choice(blocks[(peaks > 0.03) & (peaks < 0.3)], (*shape[:-1], shape[-1] // weights)).reshape(
        *shape[:-1], -1
    )


def stand_in(content=b"", architecture="llama"):
    """A header that a pull accepts, with no tensors, and then any content."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    named = text("general.architecture") + struct.pack("<I", 8) + text(architecture)
    return (
        b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + named + text("general.file_type") + struct.pack("<II", 4, 7) + content
    )
