"""Write a SmolLM2 checkpoint as GGUF, so that llama.cpp can serve the same weights.

python -m scripts.support.smollm_to_gguf HuggingFaceTB/SmolLM2-1.7B-Instruct smollm2-q8_0.gguf
"""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors import safe_open

FILE_TYPES = {"Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0, "F16": gguf.LlamaFileType.MOSTLY_F16}


def convert(source: str | Path, target: Path, weights: str = "Q8_0") -> Path:
    """Convert a Hugging Face repository or a local checkpoint. `target` appears only once it is whole."""
    folder = Path(source)
    if not folder.is_dir():
        folder = Path(snapshot_download(str(source), allow_patterns=["*.json", "model.safetensors"]))
    config = _read(folder / "config.json")

    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    out = gguf.GGUFWriter(partial, "llama")
    out.add_file_type(FILE_TYPES[weights])
    out.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(out, config)
    _add_tokenizer(out, folder, config)
    _add_tensors(out, folder, config, gguf.GGMLQuantizationType[weights])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return partial.replace(target)


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _add_shape(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_tokenizer(out: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = _read(folder / "tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(_read(folder / "tokenizer_config.json")["chat_template"])


def _add_tensors(out: gguf.GGUFWriter, folder: Path, config: dict[str, Any], kind: gguf.GGMLQuantizationType) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    with safe_open(folder / "model.safetensors", "numpy") as tensors:
        for name in tensors.keys():  # noqa: SIM118  (not iterable)
            weight = tensors.get_tensor(name).astype(np.float32)
            if heads := rotary_heads.get(name.split(".")[-2]):
                weight = _interleave_rotary_halves(weight, heads)
            gguf_name = names.get_name(name, try_suffixes=(".weight",))
            if gguf_name is None:
                raise ValueError(f"{folder} is not a Llama-shaped model: GGUF has no name for its tensor {name}")
            if weight.ndim == 1:
                out.add_tensor(gguf_name, weight)
            else:
                out.add_tensor(gguf_name, gguf.quantize(weight, kind), raw_dtype=kind)


def _interleave_rotary_halves(weight: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Transformers rotates a head's two halves; llama.cpp rotates adjacent pairs."""
    halves = weight.reshape(heads, 2, -1, weight.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(weight.shape)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a Hugging Face repository, or a folder that holds the checkpoint")
    parser.add_argument("target", type=Path, help="the GGUF file to write")
    parser.add_argument("--weights", choices=FILE_TYPES, default="Q8_0")
    arguments = parser.parse_args()
    print(convert(arguments.source, arguments.target, arguments.weights))
