"""Recognise a tokenizer that lost its own way of cutting text when transformers 5 saved it again."""

import os
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import tokenizers

from ovms_py.errors import SetupError
from ovms_py.provenance import read_provenance
from ovms_py.text_files import read_json

_SAMPLE_SIZE = 2000
_MOST_CUT = 0.02  # healthy vocabularies have next to none, and Granite 4's after the damage has a fifth


def describe_damage(folder: Path, tokenizer: tokenizers.Tokenizer) -> str | None:
    provenance = read_provenance(folder)
    if (provenance and provenance.checks) or (share := _share_cut(tokenizer)) <= _MOST_CUT:
        return None
    remedy = "Replace it with the original model's." if provenance else _pull_again(folder)
    return (
        f"{folder / 'tokenizer.json'} was damaged when the model was converted: it cuts up {share:.0%} of its own "
        f"tokens, so the model reads prompts unlike any that it was trained on. {remedy}"
    )


def _share_cut(tokenizer: tokenizers.Tokenizer) -> float:
    """Tokens are learnt within the pieces that text is cut into, so the right pattern leaves each of them whole."""
    cutter = tokenizer.pre_tokenizer
    if not (isinstance(cutter, tokenizers.pre_tokenizers.ByteLevel) and cutter.use_regex):
        return 0
    size, added = tokenizer.get_vocab_size(with_added_tokens=False), tokenizer.get_added_tokens_decoder()
    texts = [tokenizer.decode([token]) for token in range(0, size, size // _SAMPLE_SIZE + 1) if token not in added]
    cut = [text for text in texts if "\ufffd" not in text and len(cutter.pre_tokenize_str(text)) > 1]
    return len(cut) / max(len(texts), 1)


def _pull_again(folder: Path) -> str:
    in_place = f"{folder.parent.name}/{folder.name}"
    name = _pulled_as(folder) or in_place
    command = ["ovms-py", "--pull", "--source_model", name, "--overwrite_models"]
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    if name != in_place:
        return f"To get a sound copy to serve in its place, run: {quote(command)}"
    return f"To repair it, run: {quote([*command, '--model_repository_path', str(folder.parent.parent)])}"


def _pulled_as(folder: Path) -> str | None:
    """The folder may have been moved since, but optimum noted where the pull kept its downloads."""
    with suppress(SetupError, KeyError, TypeError, ValueError):
        downloads = read_json(folder / "openvino_config.json")["quantization_config"]["tokenizer"]
        *_, organisation, staging, _ = PureWindowsPath(downloads).parts
        if staging.endswith(".partial"):
            return f"{organisation}/{staging[1:].removesuffix('.partial')}"
    return None
