"""Values written as JSON, as Python literals or in Gemma's notation, and their way back to strict JSON.

`scan` finds where a value ends without judging it, so a broken value spoils nothing after it. `parse` then judges
it once. Nothing is evaluated, and numbers stay text.
"""

import json
import re
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TypeAlias

from io_processing.symbols.cursor import Cursor, Reading, Tap
from io_processing.symbols.lexer import is_blank, is_tag
from io_processing.syntaxes import strings
from io_processing.syntaxes.base import Attempt, BrokenCall, at_end_of_call
from io_processing.vocabulary import SURROGATE

MAX_DEPTH = 100
"""Deeper arguments would overflow the stack of many a client's JSON reader."""

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?\d)(\d++(?:_\d++)*+)?(\.\d*+)?([eE][+-]?\d++)?", re.ASCII)
_PADDING = re.compile(r"^(-?)0+(?=\d)")
_STRING_PREFIXES = frozenset("fFrRuU")


@dataclass(frozen=True)
class Number:
    digits: str
    written: str = field(default="", compare=False)  # such as +47, which as text needs its sign

    @property
    def unpadded(self) -> "Number":
        return Number(_PADDING.sub(r"\1", self.digits))


Value: TypeAlias = "dict[str, Value] | list[Value] | str | Number | bool | None"


@dataclass(frozen=True)
class Lexicon:
    """What the tokens of a value look like."""

    punctuation: str = "{}[](),:="
    python_escapes: bool = False  # also in double quotes
    bare_keys: bool = False
    quote_tag: str = ""  # encloses a string that has no escapes


LENIENT_JSON = Lexicon()
PYTHON = Lexicon(python_escapes=True)


@dataclass(frozen=True)
class Quoted:
    body: str
    quote: str
    prefix: str = ""  # Python's f, r or u


Token = Quoted | str


def scan(cursor: Cursor, lexicon: Lexicon = LENIENT_JSON, tap: Tap | None = None) -> Reading[deque[Token]]:
    """The tokens of one value. Raises BrokenCall if the reply ends first, or at a tag outside strings.

    `tap` gets the bodies of its plain strings.
    """
    tokens: deque[Token] = deque()
    depth = 0
    while depth > 0 or not tokens:
        yield from cursor.take_while(is_blank)
        symbol = yield from cursor.peek()
        if symbol and symbol in ('"', "'", lexicon.quote_tag):
            tokens.append(Quoted((yield from strings.read_body(cursor, tap)), symbol))
        elif len(symbol) != 1:
            raise BrokenCall
        elif symbol in lexicon.punctuation:
            tokens.append((yield from cursor.take()))
            depth += (symbol in _CLOSERS) - (symbol in _CLOSERS.values())
        elif symbol in _STRING_PREFIXES and (quote := (yield from cursor.peek(1))) in ('"', "'"):
            yield from cursor.take()
            tokens.append(Quoted((yield from strings.read_body(cursor)), quote, symbol.lower()))
        else:
            word = yield from cursor.take_while(lambda symbol: not is_tag(symbol) and symbol not in lexicon.punctuation)
            tokens.append(word.rstrip())
    return tokens


def parse(tokens: deque[Token], lexicon: Lexicon = LENIENT_JSON) -> Value:
    return _Parser(tokens, lexicon).value(depth=0)


def parse_keywords(tokens: deque[Token], lexicon: Lexicon = PYTHON, signs: str = "=") -> dict[str, Value]:
    """`(key=value, ...)`, in any brackets and with any of `signs` after a key. Keys need not be identifiers."""
    closer = _CLOSERS[str(tokens.popleft())]
    return _Parser(tokens, lexicon).members(signs, closer, bare_keys=True, depth=1)


def parse_key(tokens: deque[Token], lexicon: Lexicon, *, is_keyword: bool) -> str:
    return _Parser(tokens, lexicon).key(bare=is_keyword or lexicon.bare_keys)


def parse_text(text: str) -> Value:
    """A text that holds one value and nothing else."""
    cursor = Cursor(text.strip())
    cursor.close(cut=False)
    try:
        next(scan(cursor))
    except StopIteration as scanned:  # at once, since a closed cursor never waits
        if cursor.at_stop:
            return parse(scanned.value)
    raise BrokenCall


def is_json(text: str) -> bool:
    """Whether a text that has been parsed was strict JSON."""
    try:
        json.loads(text, parse_int=str)
    except ValueError:
        return False
    return True


def read_json(cursor: Cursor, attempt: Attempt) -> Reading[Value]:
    start = cursor.position
    value = parse((yield from scan(cursor)))
    attempt.repaired |= not is_json(cursor.text_since(start))
    return value


def read_object(cursor: Cursor, attempt: Attempt) -> Reading[dict[str, Value]]:
    """A JSON object, or nothing at all before the next tag."""
    if (yield from at_end_of_call(cursor)):
        return as_object(None, attempt)
    if (yield from cursor.peek()) not in ("{", '"'):
        raise BrokenCall
    return as_object((yield from read_json(cursor, attempt)), attempt)


def as_object(value: Value, attempt: Attempt) -> dict[str, Value]:
    """An object that may have been left out or encoded twice."""
    if value is None or isinstance(value, str):
        attempt.repaired = True
        value = parse_text(value) if value and not value.isspace() else {}
    if not isinstance(value, dict):
        raise BrokenCall
    return value


def to_json(value: Value) -> str:
    match value:
        case dict():
            return "{" + ", ".join(f"{to_json(key)}: {to_json(item)}" for key, item in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(to_json, value)) + "]"
        case Number(digits):
            if _PADDING.match(digits):
                raise BrokenCall  # Whether `07` is seven, or a code that needs its zero, only a schema can tell.
            return digits
        case _:  # A lone surrogate stays an escape, since UTF-8 cannot carry it.
            return SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


class _Parser:
    def __init__(self, tokens: deque[Token], lexicon: Lexicon) -> None:
        self._tokens = tokens
        self._lexicon = lexicon

    def value(self, depth: int) -> Value:
        token = self._next()
        if isinstance(token, Quoted):
            return self._string(token)
        if token not in _CLOSERS:
            return WORDS[token] if token in WORDS else _number(token)
        if depth == MAX_DEPTH:
            raise BrokenCall
        if token == "{" and not self._sees_set():
            return self.members(":", "}", bare_keys=self._lexicon.bare_keys, depth=depth + 1)
        items: list[Value] = []
        while not self._accept(_CLOSERS[token]):
            items.append(self.value(depth + 1))
            if token == "(" and len(items) == 1 and self._accept(")"):
                return items[0]  # only a comma makes a tuple
            self._end_item(_CLOSERS[token])
        return items

    def members(self, signs: Collection[str], closer: str, *, bare_keys: bool, depth: int) -> dict[str, Value]:
        members: dict[str, Value] = {}
        while not self._accept(closer):
            if self._accept("**"):
                if not isinstance(unpacked := self.value(depth), dict):
                    raise BrokenCall
                members |= unpacked
            else:
                key = self.key(bare_keys)
                if not any(map(self._accept, signs)):
                    raise BrokenCall
                value = self.value(depth)
                if isinstance(members.get(key), dict) and members[key] != value:
                    raise BrokenCall  # A second "arguments" would wipe out the first.
                members[key] = value
            self._end_item(closer)
        return members

    def _sees_set(self) -> bool:
        """After an opening brace. A set is read as an array, in the order written."""
        tokens = self._tokens
        return len(tokens) > 1 and tokens[0] != "}" and (tokens[0] == "(" or tokens[1] in (",", "}"))

    def key(self, bare: bool) -> str:
        token = self._next()
        if isinstance(token, Quoted):
            return self._string(token)
        return token if bare and token not in self._lexicon.punctuation else _number(token).digits

    def _string(self, token: Quoted) -> str:
        if token.quote == self._lexicon.quote_tag or token.prefix == "r":
            return token.body
        body = _without_placeholders(token.body) if token.prefix == "f" else token.body
        python = self._lexicon.python_escapes or token.quote == "'" or bool(token.prefix)
        return strings.unescape(body, token.quote, python=python)

    def _end_item(self, closer: str) -> None:
        if not self._accept(",") and not (self._tokens and self._tokens[0] == closer):
            raise BrokenCall

    def _accept(self, punctuation: str) -> bool:
        if found := bool(self._tokens) and self._tokens[0] == punctuation:
            self._tokens.popleft()
        return found

    def _next(self) -> Token:
        if not self._tokens:
            raise BrokenCall
        return self._tokens.popleft()


def _without_placeholders(body: str) -> str:
    """The text of an f-string that has nothing to evaluate."""
    if re.search("[{}]", re.sub(r"\{\{|\}\}", "", body)):
        raise BrokenCall
    return body.replace("{{", "{").replace("}}", "}")


def _number(word: str) -> Number:
    """Python's `+1`, `.5`, `5.` and `1_000` get JSON's spelling. A JSON number stays as it is."""
    if not (found := _NUMBER.fullmatch(word)):
        raise BrokenCall
    sign, whole, fraction, exponent = found.groups("")
    return Number(sign + (whole.replace("_", "") or "0") + (".0" if fraction == "." else fraction) + exponent, word)
