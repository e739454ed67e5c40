"""Token ids to text, a little at a time."""

import codecs
from collections.abc import Iterable

from io_processing.vocabulary import Vocabulary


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
