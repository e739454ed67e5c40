"""The tokenizer as its authors published it.

transformers 5 rebuilds a tokenizer from its class's idea of it, and so drops steps that only tokenizer.json has.
"""

import shutil
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer

from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.source import tekken

_FILES = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*.jinja")
_STEPS = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")


def load(conversion: Conversion) -> Any:
    """A tokenizer of transformers, which knows the special tokens and the model's inputs, with the original's steps."""
    folder = _folder(conversion)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=conversion.trusts_code)
    if (path := folder / "tokenizer.json").exists() and hasattr(tokenizer, "backend_tokenizer"):
        original = tokenizers.Tokenizer.from_file(str(path))
        for step in _STEPS:
            setattr(tokenizer.backend_tokenizer, step, getattr(original, step))
    return tokenizer


def encode(conversion: Conversion, tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Without transformers wherever that is possible, since it is transformers that changes tokenizers."""
    if path := tekken.find(conversion.source):
        mistral = tekken.read(path)
        return [mistral.encode(text, bos=True, eos=False) for text in texts]
    if not (path := conversion.source / "tokenizer.json").exists():
        return [tokenizer.encode(text) for text in texts]
    original = tokenizers.Tokenizer.from_file(str(path))
    original.no_padding()
    original.no_truncation()
    return [original.encode(text).ids for text in texts]


def save(conversion: Conversion) -> None:
    """In place of the files that optimum has written."""
    copy_files(_folder(conversion), conversion.output)


def copy_files(source: Path, target: Path, patterns: tuple[str, ...] = _FILES + _TEMPLATES) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def _folder(conversion: Conversion) -> Path:
    """The source, or the folder into which its tekken.json is converted at the first call."""
    converted = conversion.scratch / "tekken"
    if not converted.exists():
        if not (path := tekken.find(conversion.source)):
            return conversion.source
        converted.mkdir(parents=True)
        copy_files(conversion.source, converted, _TEMPLATES)
        tekken.write(path, conversion.source, converted)
    return converted
