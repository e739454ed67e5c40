"""How a name or a key is written, as in `functions.{}:{id}`. Besides {} for the name itself, a label may have slots.

A reader takes any word in a slot, and ignores it: a call gets a fresh id, and a value is typed by the tool's schema.
"""

import json
import re
from functools import cache

from io_processing.ebnf.characters import WORD, Characters
from io_processing.ebnf.rules import EMPTY, Row, Rules, literal
from io_processing.json_schema import type_of
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.symbols.lexer import is_tag
from io_processing.syntaxes import base

_SLOT = re.compile(r"(\{(?:id|type|is_string|)\})")
_LONGEST_WORD = 64
_LONGEST_LABEL = 256  # in symbols, which bounds the work


def write(label: str, name: str, value: object = None) -> str:
    """`value` is that of the parameter which `name` is the key of."""
    words = {"{}": name, "{id}": "0", "{type}": type_of(value), "{is_string}": json.dumps(isinstance(value, str))}
    return _SLOT.sub(lambda slot: words[slot[0]], label)


def read(cursor: Cursor, label: str) -> Reading[str]:
    """The name, or "" if the text does not fit. A label that ends in a slot runs up to a tag, a brace or a new line."""
    pattern, ending = _pattern(label), _SLOT.split(label)[-1].strip()
    text = ""
    for _ in range(_LONGEST_LABEL):
        symbol = yield from cursor.peek()
        if not symbol or (is_tag(symbol) and symbol not in label):
            break
        if not ending and symbol in "{\n" and pattern.fullmatch(text):
            break
        text += yield from cursor.take()
        if ending and text.endswith(ending[-1]) and pattern.fullmatch(text):
            break
    return found["name"].strip() if (found := pattern.fullmatch(text)) else ""


def read_name(cursor: Cursor, label: str, attempt: base.Attempt) -> Reading[str]:
    """A tool's name. Raises NoCall."""
    if label == "{}":
        return (yield from base.read_name(cursor, attempt))
    return base.checked_name((yield from read(cursor, label)), attempt)


def rule(rules: Rules, label: str, name: Row) -> Row:
    row = EMPTY
    for part in _SLOT.split(label):
        if not _SLOT.fullmatch(part):
            row += literal(part)
        else:
            row += name if part == "{}" else word(rules)
    return row


def word(rules: Rules) -> Row:
    """What may fill a slot."""
    return rules.repeat((WORD | Characters.of("-")).row, 1, _LONGEST_WORD)


def lead(label: str) -> str:
    """The text before the first slot."""
    return _SLOT.split(label)[0]


@cache
def _pattern(label: str) -> re.Pattern[str]:
    """Blanks and quotes may differ. A blank has to be there only where it parts two words."""
    pattern = ""
    for part in re.findall(rf"{_SLOT.pattern[1:-1]}|(?<=[\w}}])\s+(?=[\w{{])|\S", label):
        if part == "{}":
            pattern += r"\s*+(?P=name)" if "?P<name>" in pattern else r"""\s*+(?P<name>[^\n<>"'{}]+?)"""
        elif _SLOT.fullmatch(part):
            pattern += r"[\w-]*"
        elif part.isspace():
            pattern += r"\s"
        else:
            pattern += r"\s*+" + ("[\"']" if part in "\"'" else re.escape(part))
    return re.compile(pattern + r"\s*+")
