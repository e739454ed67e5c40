"""Token ids to symbols.

A symbol is a string that holds one character or one whole tag. So `symbol == "<think>"` is true only of the tag,
never of the same characters as text, and joining symbols spells their tags out.
"""

import re
from collections.abc import Collection, Mapping
from functools import cache

from io_processing.vocabulary import TextDecoder, Vocabulary, any_of


class Hidden(str):
    """Markup that means nothing, such as a special token that is no tag: dropped from prose, text in an argument."""


def is_tag(symbol: str) -> bool:
    return len(symbol) > 1 and not isinstance(symbol, Hidden)


def is_blank(symbol: str) -> bool:
    return symbol.isspace() or isinstance(symbol, Hidden)


def symbols_of(text: str, tags: Collection[str]) -> list[str]:
    """A finished text, in which each of `tags` counts wherever it is spelled."""
    return _spelled_tags(frozenset(tags)).split(text)


class Lexer:
    """`tags` gives each tag's token. A tag without one is matched as text, and so is every tag under a grammar.

    A tag such as `<|open|>call` holds a token, which has to come as that token. Each tag is given back as the very
    key of `tags`, so one that is `Hidden` stays so.
    """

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
        spelled = {tag: vocabulary.split(tag) for tag, token in tags.items() if guided or token is None}
        held = sorted({text for tag, parts in spelled.items() if tags[tag] is None for text in parts[1::2]})
        # Such a token joins the text as half of a surrogate pair, which no ordinary token can spell.
        stand_ins = {text: text if guided else chr(0xD800 + place) for place, text in enumerate(held)}
        self._stand_ins = {vocabulary.control_tokens[text]: stand_in for text, stand_in in stand_ins.items()}
        self._meanings = {stand_in: self._alone(token) for token, stand_in in self._stand_ins.items()}
        for tag, parts in spelled.items():
            parts[1::2] = [stand_ins.get(text, text) for text in parts[1::2]]
            self._meanings["".join(parts)] = [tag]
        self._spelled = _spelled_tags(frozenset(self._meanings))
        self._translates = bool(held) or any(isinstance(tag, Hidden) for tag in spelled)
        self._decoder = TextDecoder(vocabulary, skip_special=True, continues=continues)
        self._undecided = ""

    def feed(self, token: int) -> list[str]:
        if token in self._end_tokens:
            return []
        if token in self._stand_ins:
            text = self._decoder.finish() + self._stand_ins[token]
        elif token in self._tags:
            return [*self.finish(), self._tags[token]]
        elif token in self._vocabulary.special:
            text = self._vocabulary.text(token)
            return [*self._decide(""), Hidden(text)] if text else []
        else:
            text = self._decoder.feed((token,))
        symbols, self._undecided = self._spelled.split_stream(self._undecided + text)
        return self._translated(symbols) if self._translates else symbols

    def finish(self) -> list[str]:
        return self._decide(self._decoder.finish())

    def _decide(self, ending: str) -> list[str]:
        text, self._undecided = self._undecided + ending, ""
        return self._translated(self._spelled.split(text))

    def _translated(self, symbols: list[str]) -> list[str]:
        return [meaning for symbol in symbols for meaning in self._meanings.get(symbol, (symbol,))]

    def _alone(self, token: int) -> list[str]:
        """The symbols of a token that turns out to be no part of a longer tag."""
        if token in self._tags:
            return [self._tags[token]]
        text = self._vocabulary.text(token)
        return [Hidden(text)] if token in self._vocabulary.special else list(text)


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
