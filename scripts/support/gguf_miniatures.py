"""A tiny random GGUF model of each architecture, with what llama.cpp computes from it.

The headers in gguf_miniatures.jsonl are those that llama.cpp's converter wrote for miniatures from transformers, and
for `deci` a Llama's with parts of layers taken out. They lack two settings that llama.cpp ignores: Phi-3's
window and `yarn_truncate`. `scripts/check gguf record` writes the log-probabilities.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers import pre_tokenizers

FILE = Path(__file__).with_suffix(".jsonl")
CASES = {case["name"]: case for case in map(json.loads, FILE.read_text(encoding="utf-8").splitlines())}
TOKENS = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3] + [1] * (len(TOKENS) - 1),
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 0,
}
# The longer ones outgrow the sliding windows, and the contexts from which RoPE is scaled.
PROMPTS = [[1 + (37 * at + length) % 256 for at in range(length)] for length in (3, 20, 45, 70, 90, 150)]


def write(name: str, file: Path) -> Path:
    case, random = CASES[name], np.random.RandomState(0)  # whose numbers no release of numpy changes
    out = gguf.GGUFWriter(file, case["architecture"])
    add_keys(out, {f"{out.arch}.{key}": value for key, value in case["settings"].items()} | TOKENIZER)
    for pattern, shape in case["tensors"].items():
        for tensor in dict.fromkeys(map(pattern.format, range(case["settings"]["block_count"]))):
            if tensor.startswith("rope_"):
                values = random.uniform(1, 8, shape)
            elif tensor.endswith("ssm_a"):  # slow decay, so that a wrong state shows
                values = -np.exp(random.uniform(-4, 0, shape))
            elif len(shape) > 1:  # wide, so that attention is sharp and a wrong position shows
                values = random.normal(0, 1.3 / np.sqrt(shape[-1]), shape)
            else:
                values = random.normal(not tensor.endswith("bias"), 0.2, shape)
            out.add_tensor(tensor, values.astype(np.float32))
    finish(out)
    return file


def add_keys(out: gguf.GGUFWriter, keys: dict[str, Any]) -> None:
    for key, value in keys.items():
        out.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )


def finish(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
