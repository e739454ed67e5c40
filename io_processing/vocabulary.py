"""What each token id stands for."""

import codecs
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, groupby

_SLICE = 500_000  # characters that are cheap enough to encode at once
_SCAN = 2**14  # characters to search at once: the GIL can change hands only between searches
SURROGATE = re.compile("[\ud800-\udfff]")


class TagError(ValueError):
    """The vocabulary lacks a token that a format cannot do without."""


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, which no tokenizer takes. It becomes U+FFFD."""
    if text.isascii():
        return text
    return "".join(SURROGATE.sub("\ufffd", text[at : at + _SCAN]) for at in range(0, len(text), _SCAN))


class Vocabulary:
    """A tokenizer, reduced to what prompts and parsers need.

    `pieces` holds each id's bytes. A normal decode drops the `special` ids and keeps the `added` ones; both
    kinds are control tokens. `encode` adds no tokens of its own, and turns a spelled control token into its id.
    `strips_leading_space` is true where a decode drops the space before the first word, as SentencePiece does.
    `encode_ordinary`, if the tokenizer can offer it, is `encode` without the search for control tokens.
    """

    def __init__(
        self,
        pieces: Sequence[bytes],
        encode: Callable[[str], list[int]],
        *,
        special: Iterable[int] = (),
        added: Iterable[int] = (),
        strips_leading_space: bool = False,
        encode_ordinary: Callable[[str], list[int]] | None = None,
    ) -> None:
        self.encode = encode
        self._encode_ordinary = encode_ordinary or encode
        self.special = frozenset(special)
        self.strips_leading_space = strips_leading_space
        self._pieces = pieces
        self._control_ids = self.special.union(added)
        self.control_tokens = {self.text(token): token for token in sorted(self._control_ids)}

    @classmethod
    def of_bytes(cls, special: Sequence[str]) -> "Vocabulary":
        """A made-up vocabulary: one token for each byte, and these special ones."""

        def encode(text: str) -> list[int]:
            ids: list[int] = []
            for place, part in enumerate(vocabulary.split(text)):
                ids += [vocabulary.control_tokens[part]] if place % 2 else part.encode()
            return ids

        pieces = [bytes([byte]) for byte in range(256)] + [token.encode() for token in special]
        vocabulary = cls(pieces, encode, special=range(256, len(pieces)))
        return vocabulary

    def __len__(self) -> int:
        return len(self._pieces)

    def piece(self, token: int) -> bytes:
        """Models pad their output layer, so an id past the table is possible. It stands for nothing."""
        return self._pieces[token] if 0 <= token < len(self._pieces) else b""

    def text(self, *tokens: int) -> str:
        """The tokens spelled out, special ones included."""
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def require(self, tag: str) -> int:
        """The id of `tag`, which must encode to one control token."""
        if tag in self.control_tokens:
            return self.control_tokens[tag]
        pieces = [self.text(token) for token in self.encode(tag)]
        raise TagError(f"the tag {tag} must be a single special token, but this tokenizer encodes it as {pieces}")

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Encoding takes some hundred times a text's size in memory, so a huge one is counted in slices first."""
        if len(text) <= _SLICE:
            return False
        counts = (len(self.encode(text[start : start + _SLICE])) for start in range(0, len(text), _SLICE))
        return any(total > tokens * 1.1 for total in accumulate(counts))  # the margin is for tokens that were cut

    def split(self, text: str) -> list[str]:
        """Text and spelled control tokens in turn, starting and ending with text."""
        return self._control_pattern.split(text)

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """Encode what `split` returns. Whatever the text parts spell, they become ordinary tokens."""
        tokens = [self.control_tokens[part] for part in parts[1::2]]
        ids = self.encode("".join(parts))
        if [token for token in ids if token in self._control_ids] == tokens:
            return ids
        ids = self.encode_text(parts[0])
        for token, text in zip(tokens, parts[2::2], strict=True):
            ids += [token, *self.encode_text(text)]
        return ids

    def encode_text(self, text: str) -> list[int]:
        """As ordinary tokens that follow others, whatever it spells."""
        ids = self._continue_with(text) if text else []
        if self._control_ids.isdisjoint(ids):
            return ids
        if len(text) == 1:  # unknown to the tokenizer, or a control token by itself
            spelled = [self._byte_tokens.get(byte) for byte in text.encode()]
            return ids if None in spelled else [token for token in spelled if token is not None]
        # Cut through a look-alike. One that only the tokenizer's normalizer brings out is found by halving.
        cuts = [match.start() + 1 for match in self._control_pattern.finditer(text)] or [len(text) // 2]
        cut = min(cuts[len(cuts) // 2], len(text) - 1)
        return self.encode_text(text[:cut]) + self.encode_text(text[cut:])

    def _continue_with(self, text: str) -> list[int]:
        """SentencePiece puts a space before the start of a text, so give it another start and take that off again."""
        if self.strips_leading_space:
            start, ids = self._encode_ordinary("\n"), self._encode_ordinary("\n" + text)
            if ids[: len(start)] == start:
                return ids[len(start) :]
        return self._encode_ordinary(text)

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        single = ((piece[0], token) for token, piece in enumerate(self._pieces) if len(piece) == 1)
        return {byte: token for byte, token in single if token not in self._control_ids}

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({any_of(self.control_tokens)})")


class TextDecoder:
    """Streams the text that the tokenizer's own decode gives, holding back a character until it is whole.

    With `continues`, the text goes on from a prompt, so the space before its first word is kept.
    """

    def __init__(self, vocabulary: Vocabulary, *, skip_special: bool, continues: bool) -> None:
        self._piece = vocabulary.piece
        self._skipped = vocabulary.special if skip_special else frozenset()
        self._drops_space = vocabulary.strips_leading_space and not continues
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, ids: Iterable[int]) -> str:
        data = b"".join([self._piece(token) for token in ids if token not in self._skipped])
        if data and self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def finish(self) -> str:
        """U+FFFD if the last character never became whole."""
        return self._utf8.decode(b"", final=True)


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words, nested by prefix: vocabularies reserve thousands of tokens."""
    return _nested(sorted(filter(None, words))) or "(?!)"


def _nested(words: Sequence[str]) -> str:
    if len(words) <= 1:
        return re.escape("".join(words))
    branches = [
        re.escape(first) + _nested([word[1:] for word in group])
        for first, group in groupby(filter(None, words), lambda word: word[0])
    ]
    return f"(?:{'|'.join(branches)}){'' if words[0] else '?'}"
