"""Makes a miniature's PyTorch folder, with transformers' greedy replies: `python -m ... NAME TOKENIZER_FOLDER FOLDER`.

It can be a process of its own because architectures need different versions of transformers.
"""

import json
import math
import random
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from scripts.support.command import ScriptError
from scripts.support.miniature_configs import CONFIGS

_NEW_TOKENS = 10
_IDS = random.Random(1).sample(range(300, 40_000), 700)
# Short and long ones, of which two share several cache blocks.
_PROMPTS = [_IDS[:9], _IDS[10:80], _IDS[100:400], _IDS[100:300] + _IDS[600:]]


def build(name: str, tokenizer_folder: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(tokenizer_folder / file, folder / file)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    _save(CONFIGS[name] | {"vocab_size": tokenizer.get_vocab_size(), "torch_dtype": "bfloat16"}, folder)
    (folder / "replies.json").write_text(json.dumps(cases(folder)))


def cases(folder: Path) -> list[dict[str, Any]]:
    """Prompts with transformers' replies, which are seen to depend on every matrix of the model."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise ScriptError(f"{folder} was saved without {sorted(loading['missing_keys'])}")
    model.requires_grad_(False)
    sequences = [_continued(model, prompt) for prompt in _PROMPTS]
    if idle := list(_idle_matrices(model, sequences)):
        raise ScriptError(f"{folder} could not show a fault in {', '.join(idle)}: no reply depends on it")
    decode = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode
    return [
        {"prompt": ids[:-_NEW_TOKENS], "tokens": _NEW_TOKENS, "text": decode(ids[-_NEW_TOKENS:])} for ids in sequences
    ]


def _save(config: dict[str, Any], folder: Path) -> None:
    """In bfloat16, and with the config as it is written here, not as this transformers would rewrite it."""
    (folder / "config.json").write_text(json.dumps(config))
    parsed = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model = transformers.AutoModelForCausalLM.from_config(parsed, trust_remote_code=False)
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        if weight.ndim > 1:  # wide, so that attention is sharp and a wrong position changes the reply
            weight.normal_(std=1.6 / math.sqrt(weight.shape[-1]))
        elif name.endswith("A_log"):  # slow decay, so that a wrong recurrent state does too
            weight.uniform_(-6, 0)
        elif name.endswith("dt_bias"):
            weight.uniform_(-4, 0)
        else:  # norms and biases start as ones and zeros, whose absence would not show
            weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(folder)
    save_file(_as_published(config, load_file(folder / "model.safetensors")), folder / "saved", {"format": "pt"})
    del model
    (folder / "saved").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architectures": parsed.architectures} | config))


def _as_published(config: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    if config["model_type"] == "nemotron_h":
        return {name.replace("backbone.embedding.", "backbone.embeddings."): it for name, it in weights.items()}
    if config.get("num_nextn_predict_layers"):  # GLM stores a layer for drafting after its last
        last, extra = (f"model.layers.{config['num_hidden_layers'] + step}." for step in (-1, 0))
        width = config["hidden_size"]
        drafting = {name.replace(last, extra): it.clone() for name, it in weights.items() if name.startswith(last)}
        drafting |= {f"{extra}{norm}.weight": torch.ones(width) for norm in ("enorm", "hnorm", "shared_head.norm")}
        return weights | drafting | {f"{extra}eh_proj.weight": torch.ones(width, 2 * width)}
    return weights


def _continued(model: Any, ids: list[int]) -> list[int]:
    for _ in range(_NEW_TOKENS):
        ids = ids + _best(model, ids, 1)
    return ids


def _best(model: Any, ids: list[int], last: int) -> list[int]:
    best: list[int] = model(torch.tensor([ids]), use_cache=False, logits_to_keep=last).logits[0].argmax(1).tolist()
    return best


def _idle_matrices(model: Any, sequences: list[list[int]]) -> Iterator[str]:
    """Those without which every reply stays the same."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            kept, weight.data = weight.data, torch.zeros_like(weight)
            if all(_best(model, ids[:-1], _NEW_TOKENS) == ids[-_NEW_TOKENS:] for ids in sequences):
                yield name
            weight.data = kept


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
