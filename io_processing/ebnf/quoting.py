"""Strings, whichever way they are quoted.

XGrammar prepares a mask for each place in a grammar, and must walk the whole vocabulary for a place that takes most
characters. A token that runs past the end of its rule is left to be tried at every step. So the rules here run to
the closing quote where they can, and count in blocks where that would take too many places.
"""

import json
from dataclasses import dataclass

from io_processing.ebnf.characters import ANY, CONTROL, DIGIT, Characters, between
from io_processing.ebnf.rules import EMPTY, NEVER, Row, Rules, literal

_BLOCK, _LONGEST_SPELLED_OUT = 32, 100
_SHORT_ESCAPES = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\\": "\\"}
_HEX = DIGIT | between("a", "f") | between("A", "F")


@dataclass(frozen=True)
class Quoting:
    """A string stands between two `quote`s. It has JSON's escapes, unless it is raw text that `stops` would end."""

    quote: str
    stops: tuple[str, ...] = ()
    has_escapes: bool = True

    def exactly(self, text: str) -> Row:
        if self.has_escapes:
            text = json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()
            text = text if self.quote == '"' else text.replace('\\"', '"').replace(self.quote, f"\\{self.quote}")
        return literal(self.quote + text + self.quote)

    def anything(self, rules: Rules) -> Row:
        quote = literal(self.quote)
        return quote + self._rest(rules) if self.has_escapes else quote + rules.text_without(self.stops) + quote

    def of_length(self, rules: Rules, least: int, most: int | None) -> Row:
        block, quote = self._run(rules, _BLOCK, EMPTY), literal(self.quote)
        if most is None and not self.has_escapes:
            # Markup often comes first. So one character may be any, if what would complete a stop is kept out.
            stops = self.stops
            if least == 1:
                quote, least, stops = quote + ANY.row, 0, tuple(stop[1:] for stop in stops)
            rest = rules.text_without(stops) + literal(self.quote)
        elif most is None:
            rest = self._rest(rules)
        else:
            blocks, odd = _in_blocks(most - least)
            rest = rules.repeat(block, blocks, blocks) + self._rest_within(rules, odd)
            if blocks:
                rest = rules.choice(rules.repeat(block, 0, blocks - 1) + self._rest_within(rules, _BLOCK - 1), rest)
        blocks, odd = divmod(least, _BLOCK)
        return quote + rules.repeat(block, blocks, blocks) + self._run(rules, odd, rest)

    def spellings(self, characters: Characters) -> list[Row]:
        """The ways to write one of the characters."""
        if not self.has_escapes:
            # Counting and watching for a stop cannot be had at once, so no stop may begin, unless it is all there is.
            return [((characters - Characters.of(stop[0] for stop in self.stops)) or characters).row]
        escapes = {**_SHORT_ESCAPES, self.quote: self.quote}
        letters = Characters.of(letter for character, letter in escapes.items() if character in characters)
        rows = [(characters - CONTROL - Characters.of(escapes)).row, literal("\\") + letters.row]
        if characters and not characters - CONTROL and not letters:
            rows.append(literal(f"\\u{characters.ranges[0][0]:04x}"))
        return [row for row in rows if NEVER[0] not in row]

    def step(self, rules: Rules, characters: Characters, then: Row) -> Row:
        spellings = self.spellings(characters)
        if len(spellings) > 1:
            then = rules.named(then)
        return rules.choice(*(row + then for row in spellings))

    def _run(self, rules: Rules, count: int, then: Row) -> Row:
        for _ in range(count):
            then = self.step(rules, ANY, then)
        return then

    def _rest_within(self, rules: Rules, count: int) -> Row:
        rest = close = literal(self.quote)
        for _ in range(count):
            rest = rules.choice(close, *(row + rest for row in self.spellings(ANY)))
        return rest

    def _rest(self, rules: Rules) -> Row:
        return rules.loop(*self.spellings(ANY), literal("\\") + _rare_escape(rules), then=literal(self.quote))


def length_cost(least: int, most: int | None) -> int:
    """How many walks of the vocabulary `of_length` takes."""
    blocks, odd = _in_blocks(0 if most is None else most - least)
    return least % _BLOCK + (_BLOCK if blocks else odd) + (_BLOCK if blocks or least >= _BLOCK else 0)


def _in_blocks(count: int) -> tuple[int, int]:
    return divmod(count, _BLOCK) if count > _LONGEST_SPELLED_OUT else (0, count)


def _rare_escape(rules: Rules) -> Row:
    """Half a surrogate pair is legal JSON, but many a client fails on it."""
    digit, d = _HEX.row, Characters.of("dD")
    high, low = Characters.of("89abAB").row, Characters.of("cdefCDEF").row
    pair = d.row + high + digit * 2 + literal("\\u") + d.row + low + digit * 2
    code = rules.choice((_HEX - d).row + digit * 3, d.row + between("0", "7").row + digit * 2, pair)
    return rules.choice(literal("/"), literal("u") + code)


DOUBLE_QUOTES = Quoting('"')
UNQUOTED = Quoting("", has_escapes=False)
