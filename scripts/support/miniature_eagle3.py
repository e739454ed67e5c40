"""A random EAGLE3 draft for a real model, laid out as AngelSlim publishes theirs: one file, and no tokenizer."""

import json
from pathlib import Path

import tokenizers
import torch

from ovms_py.model_files.folder import ModelFolder

# All that it can propose. A text that repeats them has some proposals accepted, and most rejected.
_WORDS = (" ha", " the")
_TEXTS = ("She said:" + " ha" * 30, "The capital of", "def add(a, b):", "Over the hill and the river, " * 50, "One two")
_SHARED = ("hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size", "max_position_embeddings")


def prompts(main: Path) -> list[list[int]]:
    tokenizer = tokenizers.Tokenizer.from_file(str(main / "tokenizer.json"))
    return [tokenizer.encode(text).ids for text in _TEXTS]


def build(main: Path, folder: Path) -> None:
    config = {key: ModelFolder(main).config[key] for key in _SHARED}
    config |= {"architectures": ["Eagle3LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    config |= {"intermediate_size": 128, "draft_vocab_size": len(_WORDS), "torch_dtype": "float16"}
    width = config["hidden_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"fc": (width, 3 * width), "lm_head": (len(_WORDS), width)}
    layer = {"q": (width, 2 * width), "k": (keys, 2 * width), "v": (keys, 2 * width), "o": (width, width)}
    shapes |= {f"midlayer.self_attn.{name}_proj": shape for name, shape in layer.items()}
    layer = {"gate": (128, width), "up": (128, width), "down": (width, 128)}
    shapes |= {f"midlayer.mlp.{name}_proj": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    weights = {f"{name}.weight": (torch.randn(shape) * shape[1] ** -0.5).half() for name, shape in shapes.items()}
    norms = ("norm", "midlayer.hidden_norm", "midlayer.input_layernorm", "midlayer.post_attention_layernorm")
    weights |= {f"{name}.weight": torch.ones(width).half() for name in norms}
    tokenizer = tokenizers.Tokenizer.from_file(str(main / "tokenizer.json"))
    ids = torch.tensor([tokenizer.encode(word, add_special_tokens=False).ids[0] for word in _WORDS])
    weights["d2t"] = ids - torch.arange(len(ids))  # what to add to a draft's id
    weights["t2d"] = torch.isin(torch.arange(config["vocab_size"]), ids)
    folder.mkdir(parents=True)
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))
