"""Token ids to symbols.

A symbol is a string that holds one character or one whole tag. So `symbol == "<think>"` is true only of the tag,
never of the same characters as text, and joining symbols spells their tags out.
"""

import re
from collections.abc import Collection, Mapping
from functools import cache

from io_processing.vocabulary import TextDecoder, Vocabulary, any_of


class Hidden(str):
    """A special token that is no tag of the format. It is dropped from prose, but is text inside an argument."""


def is_tag(symbol: str) -> bool:
    return len(symbol) > 1 and not isinstance(symbol, Hidden)


def is_blank(symbol: str) -> bool:
    return symbol.isspace() or isinstance(symbol, Hidden)


def symbols_of(text: str, tags: Collection[str]) -> list[str]:
    """A finished text, in which each of `tags` counts wherever it is spelled."""
    return _spelled_tags(frozenset(tags)).split(text)


class Lexer:
    """`tags` gives each tag's token. A tag without one is matched as text, and so is every tag under a grammar."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        tags: Mapping[str, int | None],
        end_tokens: Collection[int],
        *,
        guided: bool = False,
        continues: bool = False,
    ) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._tags = {token: tag for tag, token in tags.items() if token is not None}
        self._spelled = _spelled_tags(frozenset(tag for tag, token in tags.items() if guided or token is None))
        self._decoder = TextDecoder(vocabulary, skip_special=True, continues=continues)
        self._undecided = ""

    def feed(self, token: int) -> list[str]:
        if token in self._end_tokens:
            return []
        if token in self._tags:
            return [*self.finish(), self._tags[token]]
        if token in self._vocabulary.special:
            text = self._vocabulary.text(token)
            return [*self._decide(""), Hidden(text)] if text else []
        symbols, self._undecided = self._spelled.split_stream(self._undecided + self._decoder.feed((token,)))
        return symbols

    def finish(self) -> list[str]:
        return self._decide(self._decoder.finish())

    def _decide(self, ending: str) -> list[str]:
        text, self._undecided = self._undecided + ending, ""
        return self._spelled.split(text)


class _SpelledTags:
    """Finds the tags that are written in ordinary tokens."""

    def __init__(self, tags: Collection[str]) -> None:
        self._initials = {tag[0] for tag in tags}
        self._beginnings = {tag[:length] for tag in tags for length in range(1, len(tag))}
        symbol = f"{any_of(tags)}|."
        self._symbol = re.compile(symbol, re.DOTALL)
        self._symbol_or_beginning = re.compile(rf"(?:{any_of(self._beginnings)})\Z|{symbol}", re.DOTALL)

    def split(self, text: str) -> list[str]:
        return self._symbol.findall(text)

    def split_stream(self, text: str) -> tuple[list[str], str]:
        """The symbols that are certain, and the end of the text if that may yet grow into a tag."""
        if self._initials.isdisjoint(text):
            return list(text), ""
        symbols = self._symbol_or_beginning.findall(text)
        return (symbols[:-1], symbols[-1]) if symbols[-1] in self._beginnings else (symbols, "")


_spelled_tags = cache(_SpelledTags)
