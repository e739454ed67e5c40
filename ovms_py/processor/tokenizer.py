"""A tokenizer of the `tokenizers` library, reduced to a Vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import tokenizers

from io_processing.vocabulary import Vocabulary, well_formed
from ovms_py.model_files.preprocessing.tokenizer_json import markup_among, token_pieces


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
    pieces = token_pieces(tokenizer)

    ordinary = tokenizers.Tokenizer(tokenizer.model)  # shares the model's memory, and knows no control tokens
    ordinary.normalizer, ordinary.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    # In a GGUF file of Gemma, no merge makes a run of blanks, so code would have a token for each one.
    texts = {token: added[token] for token in added.keys() - special - markup}
    ordinary.add_tokens([entry for token, entry in texts.items() if ordinary.token_to_id(entry.content) == token])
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


def strips_leading_space(pieces: Sequence[bytes], decode: Callable[[list[int]], str]) -> bool:
    word = next((token for token, piece in enumerate(pieces) if piece[:1] == b" " and piece[1:].isalpha()), None)
    return word is not None and not decode([word]).startswith(" ")
