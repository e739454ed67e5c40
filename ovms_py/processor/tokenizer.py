"""A tokenizer of the `tokenizers` library, reduced to a Vocabulary."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import tokenizers

from io_processing.vocabulary import Vocabulary, well_formed

# Byte-level BPE shows the printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF_CHARACTER = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}

_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
_HTML_TAG = re.compile(
    "</?(?:a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup"
    "|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


class Encoder(Protocol):
    def __call__(self, text: str, *, add_special_tokens: bool = False) -> list[int]: ...


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    encode: Encoder


def from_library(tokenizer: tokenizers.Tokenizer) -> Tokenizer:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    added = tokenizer.get_added_tokens_decoder()
    special = {token for token, entry in added.items() if entry.special}
    markup = markup_among({token: entry.content for token, entry in added.items()})

    is_byte_level = tokenizer.decoder is not None and b"ByteLevel" in tokenizer.decoder.__getstate__()
    to_bytes = byte_level_piece if is_byte_level else sentence_piece
    size = max(tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
    pieces = [to_bytes(tokenizer.id_to_token(token) or "") for token in range(size)]
    for token in added if is_byte_level else special | markup:
        pieces[token] = added[token].content.encode()

    ordinary = tokenizers.Tokenizer(tokenizer.model)  # shares the model's memory, and knows no added tokens
    ordinary.normalizer, ordinary.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    encode = _encoder(tokenizer)
    vocabulary = Vocabulary(
        pieces,
        encode,
        special=special,
        added=markup,
        strips_leading_space=strips_leading_space(pieces, tokenizer.decode),
        encode_ordinary=_encoder(ordinary),
    )
    return Tokenizer(vocabulary, encode)


def _encoder(tokenizer: tokenizers.Tokenizer) -> Encoder:
    def encode(text: str, *, add_special_tokens: bool = False) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run.
        [encoding] = tokenizer.encode_batch_fast([well_formed(text)], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    return encode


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


def strips_leading_space(pieces: Sequence[bytes], decode: Callable[[list[int]], str]) -> bool:
    word = next((token for token, piece in enumerate(pieces) if piece[:1] == b" " and piece[1:].isalpha()), None)
    return word is not None and not decode([word]).startswith(" ")
