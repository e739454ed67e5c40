"""How values are spelled: as JSON, unless a syntax says otherwise."""

import json
import re
from dataclasses import dataclass

from io_processing.ebnf.characters import WORD, Characters
from io_processing.ebnf.quoting import DOUBLE_QUOTES, Quoting
from io_processing.ebnf.rules import EMPTY, NEVER, Row, Rules, literal

MAX_INDENT, MAX_GAP = 32, 4
_IN_KEY = WORD | Characters.of("-.")
_LONGEST_SHARED_PREFIX = 40


def space(rules: Rules) -> Row:
    """What may stand between the parts of a value: a blank, or a line break and its indent."""
    indent = rules.repeat(Characters.of(" \t").row, 0, MAX_INDENT)
    return rules.choice(EMPTY, literal(" "), literal("\n") + indent)


def gap(rules: Rules) -> Row:
    """What may stand between tags."""
    return rules.repeat(Characters.of(" \n").row, 0, MAX_GAP)


@dataclass(frozen=True, kw_only=True)
class Notation:
    quotings: tuple[Quoting, ...] = (DOUBLE_QUOTES,)
    python_words: bool = False  # True, False and None will do too
    bare_keys: bool = False
    brackets: str = "{}"
    colon: str = ":"
    members: "Notation | None" = None  # of the values inside an object or array, if it is another

    @property
    def inner(self) -> "Notation":
        return self.members or self

    @property
    def key_quoting(self) -> Quoting:
        return self.inner.quotings[0]

    def constant(self, rules: Rules, value: object) -> Row:
        match value:
            case str():
                return rules.choice(*(quoting.exactly(value) for quoting in self.quotings))
            case None | bool():
                return rules.one_of([json.dumps(value), *[repr(value)] * self.python_words])
            case list():
                return self.array(rules, self._joined(rules, [self.inner.constant(rules, item) for item in value]))
            case dict():
                pairs = ((self.key(rules, key), self.inner.constant(rules, item)) for key, item in value.items())
                return self.object(rules, self._joined(rules, [self.member(rules, *pair) for pair in pairs]))
        return literal(json.dumps(value))

    def string(self, rules: Rules) -> Row:
        return rules.choice(*(quoting.anything(rules) for quoting in self.quotings))

    def comma(self, rules: Rules) -> Row:
        return literal(",") + space(rules)

    def array(self, rules: Rules, items: Row, *, or_empty: bool = False) -> Row:
        return self._enclosed(rules, "[]", items, or_empty)

    def object(self, rules: Rules, members: Row, *, or_empty: bool = False) -> Row:
        return self._enclosed(rules, self.brackets, members, or_empty)

    def member(self, rules: Rules, key: Row, value: Row) -> Row:
        return key + literal(self.colon) + rules.optional(literal(" ")) + value

    def key(self, rules: Rules, name: str) -> Row:
        return (
            literal(name) if self.bare_keys and re.fullmatch(r"[\w$@.-]+", name) else self.inner.constant(rules, name)
        )

    def other_key(self, rules: Rules, taken: list[str]) -> Row:
        """Any key but those that are `taken`. If there are any, it is a plain word."""
        if self.bare_keys:
            return _other_word(rules, taken, 0, EMPTY)
        if not taken:
            return self.inner.string(rules)
        quote = literal(self.key_quoting.quote)
        return quote + _other_word(rules, taken, 0, quote)

    def _joined(self, rules: Rules, rows: list[Row]) -> Row:
        return tuple(symbol for place, row in enumerate(rows) for symbol in self.comma(rules) * bool(place) + row)

    def _enclosed(self, rules: Rules, brackets: str, inside: Row, or_empty: bool) -> Row:
        filled = literal(brackets[0]) + space(rules) + inside + space(rules) + literal(brackets[1]) if inside else NEVER
        return rules.choice(filled, literal(brackets) if or_empty or not inside else NEVER)


def _other_word(rules: Rules, endings: list[str], length: int, then: Row) -> Row:
    """`endings` is what is left of the taken words that begin with the `length` characters written so far."""
    initials = sorted({ending[0] for ending in endings if ending and ending[0] in _IN_KEY})
    rows = [(_IN_KEY - Characters.of(initials)).row + rules.loop(_IN_KEY.row, then=then)]
    if length and "" not in endings:
        rows.append(then)
    for initial in initials if length < _LONGEST_SHARED_PREFIX else ():
        shorter = [ending[1:] for ending in endings if ending.startswith(initial)]
        rows.append(literal(initial) + _other_word(rules, shorter, length + 1, then))
    return rules.choice(*rows)


JSON = Notation()
