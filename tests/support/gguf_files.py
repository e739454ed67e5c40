"""Miniature GGUF models with random weights."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, HEADS, KV_HEADS, LAYERS = 256, 4, 2, 2  # the width of a K-quant's block
TOKENS = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), "ab"]


def write(folder, architecture="llama", *, types=None, keys=None, vectors=None, head=64, tensors_a_part=0):
    """Gives the file, or its first part.

    A matrix is Q8_0, unless `types` has part of its name. `keys` change the header, where None leaves one out.
    `vectors` gives the length of each further tensor by its name, in which {} stands for each layer.
    """
    folder.mkdir(exist_ok=True)
    out = gguf.GGUFWriter(folder / "model.gguf", architecture, split_max_tensors=tensors_a_part)
    for key, value in (_keys(head) | (keys or {})).items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            out.add_key_value(key.format(architecture), value, kind)
    random = np.random.default_rng(0)
    for pattern, shape in (_shapes(head) | {name: (size,) for name, size in (vectors or {}).items()}).items():
        for name in dict.fromkeys(pattern.format(layer) for layer in range(LAYERS)):
            if len(shape) == 1:
                out.add_tensor(name, random.normal(1, 0.5, shape).astype(np.float32))
            else:
                kind = Type[next((kind for part, kind in (types or {}).items() if part in name), "Q8_0")]
                out.add_tensor(name, _matrix(random, shape, kind), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return min(folder.glob("model*.gguf"))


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
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [3] + [1] * (len(TOKENS) - 1),
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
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


def _matrix(random, shape, kind):
    if not kind.name.endswith("_K"):
        return gguf.quantize(random.normal(0, 0.08, shape).astype(np.float32), kind)
    # The package cannot make K-quants. Any bytes will do, if each block's own scales are small.
    blocks = random.integers(0, 256, (shape[0], shape[1] // WIDTH, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    blocks.view(np.float16)[..., slice(-1, None) if kind == Type.Q6_K else slice(2)] = 2**-14
    return blocks.reshape(shape[0], -1)
