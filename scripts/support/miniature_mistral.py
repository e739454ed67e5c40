"""Miniatures of Mistral's repositories, with their files, tensor names and precisions: `python -m ... NAME FOLDER`."""

import json
import math
import random
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from safetensors.torch import save_file
from transformers.integrations.mistral import convert_tekken_tokenizer

from ovms_py.repository.export.source.source_model import widening_options
from scripts.support.command import ScriptError
from scripts.support.miniature_configs import SIZES
from scripts.support.tekken_file import RESERVED, SMALL, write_tekken

_TEXT: dict[str, Any] = SIZES | {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": SMALL, "rms_norm_eps": 1e-5}
_TEXT |= {"sliding_window": None, "max_position_embeddings": 131072}
_MISTRAL = _TEXT | {"model_type": "mistral", "rope_theta": 1e9}
# The original context is 64 tokens, not thousands, so that the prompts reach far past it.
_YARN = {"rope_type": "yarn", "type": "yarn", "rope_theta": 1e6, "factor": 16.0, "beta_fast": 32.0, "beta_slow": 1.0}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.1}
_MINISTRAL = _TEXT | {"model_type": "ministral3", "rope_parameters": _YARN}
_PIXTRAL = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_PIXTRAL |= {"num_attention_heads": 2, "head_dim": 16, "image_size": 56, "patch_size": 14}
_WRAPPER = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"], "vision_config": _PIXTRAL}
_FP8: dict[str, Any] = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
_FP8 |= {"modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"]}

# name -> the version of tekken.json, config.json
REPOSITORIES: dict[str, tuple[int, dict[str, Any]]] = {
    "devstral": (13, _MISTRAL | {"architectures": ["MistralForCausalLM"], "torch_dtype": "bfloat16"}),
    "mistral-small-3.2": (11, _WRAPPER | {"text_config": _MISTRAL, "torch_dtype": "bfloat16"}),
    "ministral-3": (13, _WRAPPER | {"text_config": _MINISTRAL | {"tie_word_embeddings": True}, "dtype": "bfloat16"}),
    "devstral-small-2": (13, _WRAPPER | {"text_config": _MINISTRAL, "dtype": "bfloat16", "quantization_config": _FP8}),
}

_NEW_TOKENS = 10
_IDS = random.Random(1).sample(range(RESERVED, SMALL), 700)
_PROMPTS = [_IDS[:9], _IDS[10:70], _IDS[100:400], _IDS[100:300] + _IDS[600:]]  # one reply crosses position 64


def build(name: str, folder: Path) -> None:
    """With transformers' greedy replies in replies.json."""
    version, config = REPOSITORIES[name]
    tekken = Tekkenizer.from_file(write_tekken(folder, version))
    if config.get("text_config", config)["model_type"] == "ministral3":
        convert_tekken_tokenizer(str(folder / "tekken.json")).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"bos_token_id": 1, "eos_token_id": 2}))
    weights = _random_weights(folder, tekken)
    _save(dict(_in_fp8(weights)) if "quantization_config" in config else weights, folder)
    write_replies(load(folder), tekken.decode, folder)


def load(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    options = widening_options() if hasattr(config, "quantization_config") else {}
    model, loading = _loader(config).from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    if loading["missing_keys"]:
        raise ScriptError(f"{folder} was saved without {sorted(loading['missing_keys'])}")
    return model.float()


def continued(model: Any, ids: list[int]) -> list[int]:
    with torch.no_grad():
        for _ in range(_NEW_TOKENS):
            ids = [*ids, int(model(torch.tensor([ids]), use_cache=False, logits_to_keep=1).logits.argmax())]
    return ids[-_NEW_TOKENS:]


def write_replies(model: Any, decode: Any, folder: Path) -> None:
    replies = [{"prompt": ids, "tokens": _NEW_TOKENS, "text": decode(continued(model, ids))} for ids in _PROMPTS]
    (folder / "replies.json").write_text(json.dumps(replies))


def _loader(config: Any) -> Any:
    sees = config.model_type == "mistral3"
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _random_weights(folder: Path, tekken: Tekkenizer) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(folder)
    tokens = range(tekken.n_words)
    is_text = torch.tensor([token >= RESERVED and tekken.id_to_piece(token).isascii() for token in tokens])
    torch.manual_seed(0)
    weights = {}
    for name, like in _loader(config).from_config(config).state_dict().items():
        noise = torch.randn(like.shape)
        # Wide, so that attention is sharp and a wrong position changes the reply.
        weight = noise * 1.6 / math.sqrt(like.shape[-1]) if like.ndim > 1 else 1 + 0.2 * noise
        if name.endswith(("lm_head.weight", "embed_tokens.weight")):
            weight[~is_text] /= 10  # replies are compared as text, which hides special tokens and broken characters
        if config.model_type == "mistral3":
            name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
            name = name.replace("lm_head.", "language_model.lm_head.")
        weights[name] = weight.bfloat16()
    is_tied = config.get_text_config().tie_word_embeddings
    return {name: weight for name, weight in weights.items() if not (is_tied and "lm_head" in name)}


def _in_fp8(weights: dict[str, Any]) -> Any:
    for name, weight in weights.items():
        if name.startswith("language_model.") and name.endswith("_proj.weight"):
            scale = weight.abs().max() / 440
            yield name, (weight.float() / scale).to(torch.float8_e4m3fn)
            yield f"{name}_scale_inv", scale
            yield name.replace(".weight", ".activation_scale"), torch.tensor(0.05, dtype=torch.bfloat16)
        else:
            yield name, weight


def _save(weights: dict[str, Any], folder: Path) -> None:
    """A weight and its scale fall into different shards. Beside the shards lies the copy for Mistral's own runtime."""
    places = {name: f"model-0000{1 + place % 2}-of-00002.safetensors" for place, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in places if places[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    save_file({"tok_embeddings.weight": torch.zeros(SMALL, 64)}, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps({"dim": 64, "n_layers": 2}))


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]))
