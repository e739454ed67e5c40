"""The tokenizer as its authors published it.

transformers 5 rebuilds a tokenizer from its class's idea of it, and so drops steps that only tokenizer.json has.
"""

import shutil
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer

from ovms_py.repository.export.conversion import Conversion

_FILES = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model")
_STEPS = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")


def load(conversion: Conversion) -> Any:
    """A tokenizer of transformers, which knows the special tokens and the model's inputs, with the original's steps."""
    tokenizer: Any = AutoTokenizer.from_pretrained(conversion.source, trust_remote_code=conversion.trusts_code)
    if (path := conversion.source / "tokenizer.json").exists() and hasattr(tokenizer, "backend_tokenizer"):
        original = tokenizers.Tokenizer.from_file(str(path))
        for step in _STEPS:
            setattr(tokenizer.backend_tokenizer, step, getattr(original, step))
    return tokenizer


def copy_files(source: Path, target: Path) -> None:
    for pattern in _FILES:
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)
