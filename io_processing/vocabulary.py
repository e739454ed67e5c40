"""What each token id stands for."""

from collections.abc import Callable, Iterable, Sequence


class TagError(ValueError):
    """The vocabulary lacks a token that a format cannot do without."""


class Vocabulary:
    """A tokenizer, reduced to what prompts and parsers need.

    `pieces` holds each id's bytes. A normal decode drops the `special` ids and keeps the `added` ones; both
    kinds are control tokens. `encode` adds no tokens of its own, and turns a spelled control token into its id.
    `strips_leading_space` is true where a decode drops the space before the first word, as SentencePiece does.
    """

    def __init__(
        self,
        pieces: Sequence[bytes],
        encode: Callable[[str], list[int]],
        *,
        special: Iterable[int] = (),
        added: Iterable[int] = (),
        strips_leading_space: bool = False,
    ) -> None:
        self.encode = encode
        self.special = frozenset(special)
        self.strips_leading_space = strips_leading_space
        self._pieces = pieces
        self.control_tokens = {self.text(token): token for token in sorted({*self.special, *added})}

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
