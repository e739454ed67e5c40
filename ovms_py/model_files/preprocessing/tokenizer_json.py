"""A folder's tokenizer.json as transformers reads it, and the bytes that each of its tokens stands for."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from ovms_py.errors import SetupError
from ovms_py.model_files.preprocessing import sentencepiece_model
from ovms_py.model_files.text import read_text

# Byte-level BPE shows the printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF_CHARACTER = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}

_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
_HTML_TAG = re.compile(
    "</?(?:a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup"
    "|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


def has_tokenizer_json(folder: Path) -> bool:
    """Or a SentencePiece file that is read in its place."""
    return (folder / "tokenizer.json").is_file() or sentencepiece_model.is_only_source(folder)


def load_tokenizer_json(folder: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """`settings` are those of tokenizer_config.json."""
    try:
        entries = (settings.get("added_tokens_decoder") or {}).items()
        declared = dict(sorted({int(token): tokenizers.AddedToken(**entry) for token, entry in entries}.items()))
        if sentencepiece_model.is_only_source(folder):
            tokenizer = sentencepiece_model.load(folder, settings, declared)
        else:
            tokenizer = _read(folder / "tokenizer.json")
        # transformers also honours tokens that only tokenizer_config.json declares.
        missing = [entry for token, entry in declared.items() if tokenizer.id_to_token(token) is None]
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise SetupError(f"{folder / 'tokenizer_config.json'}: added_tokens_decoder is malformed: {error}") from error
    tokenizer.add_tokens(missing)
    known = {entry.content for entry in tokenizer.get_added_tokens_decoder().values() if entry.special}
    texts = (text for _, text in named_tokens(settings) if text not in known)
    tokenizer.add_special_tokens([text for text in texts if tokenizer.token_to_id(text) is not None])
    return tokenizer


def _read(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"{path} is not a valid tokenizer: {error}") from error


def named_tokens(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """`bos_token` and its like, each with its text."""
    extra = settings.get("extra_special_tokens")
    for name, value in {**settings, **(extra if isinstance(extra, dict) else {})}.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str) and text:
            yield name, text


def token_pieces(tokenizer: tokenizers.Tokenizer) -> list[bytes]:
    """By id."""
    added = tokenizer.get_added_tokens_decoder()
    is_byte_level = tokenizer.decoder is not None and b"ByteLevel" in tokenizer.decoder.__getstate__()
    to_bytes = byte_level_piece if is_byte_level else sentence_piece
    size = max(tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
    pieces = [to_bytes(tokenizer.id_to_token(token) or "") for token in range(size)]
    markup = markup_among({token: entry.content for token, entry in added.items()})
    for token, entry in added.items():
        if is_byte_level or entry.special or token in markup:
            pieces[token] = entry.content.encode()
    return pieces


def markup_among(added: Mapping[int, str]) -> set[int]:
    """Vocabularies also add words, runs of blanks and HTML tags. Those are text, and a client may write them."""
    return {token for token, text in added.items() if re.match(r"[^\w\s▁].", text) and not _HTML_TAG.fullmatch(text)}


def byte_level_piece(text: str) -> bytes:
    try:
        return text.translate(_BYTE_OF_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:
        return text.encode()


def sentence_piece(text: str) -> bytes:
    byte = _BYTE_FALLBACK.fullmatch(text)
    return bytes.fromhex(byte[1]) if byte else text.replace("▁", " ").encode()
