"""A LoRA adapter for a miniature, with the replies of peft's unmerged model: `python -m ... FOLDER`."""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from ovms_py.model_files.text import read_json
from scripts.support import miniature_mistral
from scripts.support.command import ScriptError
from scripts.support.tekken_file import SMALL


def trained(model: Any, folder: Path, **settings: Any) -> Any:
    """Saves an adapter whose weights have all moved, as training would move them."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **settings))
    torch.manual_seed(1)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval().requires_grad_(False)


def build(folder: Path) -> None:
    """The base is beside `folder`. It counts as float32, so that rounding the merged weights changes no reply."""
    base = folder.resolve().with_name(f"{folder.name}-base")
    miniature_mistral.build("ministral-3", base)
    (base / "config.json").write_text(json.dumps(read_json(base / "config.json") | {"dtype": "float32"}))
    model = miniature_mistral.load(base)
    model.resize_token_embeddings(SMALL + 8)
    model.get_input_embeddings().weight.data[SMALL:] = 0
    targets = r".*language_model.*\.(q_proj|v_proj|down_proj|embed_tokens)"
    adapted = trained(model, folder, task_type="CAUSAL_LM", target_modules=targets)
    miniature_mistral.write_replies(adapted, Tekkenizer.from_file(base / "tekken.json").decode, folder)
    if (folder / "replies.json").read_text() == (base / "replies.json").read_text():
        raise ScriptError("The adapter changes no reply.")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
