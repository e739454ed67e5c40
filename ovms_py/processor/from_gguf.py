"""Rebuild a model's tokenizer and settings from the header of its GGUF file."""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.gguf import (
    CONTROL_TOKEN,
    NORMAL_TOKEN,
    UNKNOWN_TOKEN,
    USE_OTHER_WEIGHTS,
    USER_TOKEN,
    read_header,
)
from ovms_py.model_files.preprocessing.sentencepiece_model import scored_merges
from ovms_py.processor.description import Description, TemplateText
from ovms_py.processor.from_folder import sampling_defaults, template_files
from ovms_py.processor.tokenizer import from_library

_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# A header names one end token where a model has several, so llama.cpp too knows the others by their spelling.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "<end_of_turn>")
_TAG = re.compile(r"<\|?\w[\w|]*>")

# GGUF only names the rule by which a byte-level tokenizer cuts text into words.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_QWEN35 = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_GPT4O_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?"
_GPT4O = rf"{_GPT4O_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_WORD_RULES = {
    **{name: [_GPT2] for name in ("gpt-2", "gigachat", "a.x-4.0", "mellum", "trillion", "granite-docling")},
    **{name: [_GPT2] for name in ("olmo", "mpt")},  # GPT-NeoX's vocabulary, which Mamba has
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "starcoder", "refact", "command-r")},
    **{name: [_LLAMA3] for name in ("llama-bpe", "llama3", "llama-v3", "falcon3", "smaug-bpe", "dbrx", "lfm2")},
    **{name: [_QWEN2] for name in ("qwen2", "deepseek-r1-qwen", "kormo", "megrez", "stablelm2")},
    "qwen35": [_QWEN35],
    **{name: [_TEKKEN] for name in ("tekken", "pixtral")},
    **{name: [_GPT4O] for name in ("gpt-4o", "minimax-m2")},
    "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"],
    "bloom": [r" ?[^(\s|.,!?…。，、।۔،)]+"],
}
_PREFERS_WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "tekken", "pixtral")


def read_gguf(model: ModelFolder) -> Description:
    """A template or generation_config.json beside the file counts as it does in a folder."""
    path = model.path
    metadata = read_header(path).metadata
    refuse_unknown_tokenizer(path, metadata)
    header = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    try:
        ids = {name: header[f"{key}_token_id"] for name, key in _NAMED_TOKENS.items() if f"{key}_token_id" in header}
        special_tokens = {name: header["tokens"][token] for name, token in ids.items()}
        tokenizer = _build_tokenizer(header, [*special_tokens.values(), *_END_TOKENS])
        end_tokens = [header[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in header]
        end_tokens += [token for token, text in enumerate(header["tokens"]) if text in _END_TOKENS]
        end_tokens += header.get("eos_token_ids", [])  # Ollama's
    except KeyError as error:
        raise SetupError(f"{path} has no whole tokenizer: it lacks tokenizer.ggml.{error.args[0]}") from error
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"{path} holds a broken tokenizer: {error}") from error
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: TemplateText(metadata[key], f"{path} ({key})") for name, key in keys.items() if key in metadata}
    return Description(
        from_library(tokenizer),
        special_tokens,
        end_tokens,
        metadata.get(f"{metadata.get('general.architecture')}.context_length"),
        sampling_defaults(model),
        templates | template_files(path.parent),
    )


def refuse_unknown_tokenizer(label: object, metadata: Mapping[str, Any]) -> None:
    """Another rule in its place would give the model ids that it was not trained on."""
    kind, rule = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.pre")
    if kind not in (None, "gpt2", "llama", "gemma4"):
        problem = f"has a tokenizer of the kind {kind!r}; only 'gpt2', 'llama' and 'gemma4' are read from GGUF"
    elif kind == "gpt2" and str(rule) not in _WORD_RULES:
        named = f"the unknown pre-tokenizer {rule!r}" if rule else "no pre-tokenizer"
        problem = f"names {named}, so its text cannot be cut into the right tokens"
    else:
        return
    raise SetupError(f"{label} {problem}.\n{USE_OTHER_WEIGHTS}")


def _mended_types(header: dict[str, Any], named: list[str]) -> list[int]:
    """Many files of Gemma's fine-tunes mark the tags of a turn as ordinary tokens, which no text would encode to."""
    tags = set(_TAG.findall(" ".join([header.get("tokenizer.chat_template", ""), *named])))
    pairs = zip(header["tokens"], header["token_type"], strict=True)
    return [CONTROL_TOKEN if sort == NORMAL_TOKEN and text in tags else sort for text, sort in pairs]


def _build_tokenizer(header: dict[str, Any], named: list[str]) -> Tokenizer:
    kind, tokens = header["model"], header["tokens"]
    tokenizer = _byte_level(header) if kind == "gpt2" else _sentencepiece(header)
    tokenizer.add_tokens(
        [
            AddedToken(text, special=sort != USER_TOKEN, normalized=False, rstrip=_swallows_blanks(header, text))
            for text, sort in zip(tokens, _mended_types(header, named), strict=True)
            if sort in (UNKNOWN_TOKEN, CONTROL_TOKEN, USER_TOKEN)
        ]
    )
    usually_adds_bos = kind == "llama" or header.get("pre") in _PREFERS_WHOLE_WORDS
    if header.get("add_bos_token", usually_adds_bos) or kind == "gemma4":  # it needs one, though early files deny it
        start = [("start", header["bos_token_id"])]
        tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=start)
    return tokenizer


def _is_phi3(header: dict[str, Any]) -> bool:
    """GGUF has no keys for what its tokenizer does after a control token."""
    return header.get("general.architecture") == "phi3" and header["model"] == "llama"


def _swallows_blanks(header: dict[str, Any], token: str) -> bool:
    return _is_phi3(header) and token not in ("<unk>", "<s>", "<|endoftext|>")


def _byte_level(header: dict[str, Any]) -> Tokenizer:
    rule = header["pre"]
    ids = {text: token for token, text in enumerate(header["tokens"])}
    tokenizer = Tokenizer(models.BPE(ids, _listed_merges(header), ignore_merges=rule in _PREFERS_WHOLE_WORDS))
    patterns = _WORD_RULES[rule]
    if patterns in ([_QWEN2], [_QWEN35]):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(header: dict[str, Any]) -> Tokenizer:
    ids = {text: token for token, text in enumerate(header["tokens"])}
    merges = _listed_merges(header) if header["model"] == "gemma4" else _scored_merges(header, ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    adds_space = header.get("add_space_prefix", True)
    scheme = "never" if not adds_space else "always" if _is_phi3(header) else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(adds_space))])
    return tokenizer


def _listed_merges(header: dict[str, Any]) -> list[tuple[str, ...]]:
    return [tuple(merge.split(" ")) for merge in header["merges"]]


def _scored_merges(header: dict[str, Any], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    pieces = zip(header["tokens"], header["scores"], header["token_type"], strict=True)
    return scored_merges(((text, score) for text, score, sort in pieces if sort == NORMAL_TOKEN), ids)
