"""The position of each field in a text-format protobuf.

protobuf's own parser drops comments and unknown fields. Knowing the positions lets us name the line of any field, and
change one while the rest of the file stays as its author wrote it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from google.protobuf import text_format

_CLOSING = {"{": "}", "<": ">"}
_QUOTES = ('"', "'")
_MAX_DEPTH = 50


@dataclass
class Field:
    name: str  # an extension's or Any's name comes without brackets and spaces
    start: int
    end: int = 0
    tokens: list[str] = field(default_factory=list)  # of a scalar value, as written
    fields: list["Field"] = field(default_factory=list)  # of a message value

    def named(self, name: str) -> list["Field"]:
        return [child for child in self.fields if child.name == name]


class TextError(Exception):
    def __init__(self, position: int, cause: str) -> None:
        super().__init__(cause)
        self.position = position


def outline(text: str) -> Field:
    """The whole text as one message. Raises TextError."""
    return Field("", 0, len(text), fields=_Reader(text).fields(until="", depth=0))


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    tokenizer = text_format.Tokenizer(text.split("\n"), skip_comments=False)
    position = 0
    while not tokenizer.AtEnd():
        token = tokenizer.token
        position = text.index(token, position)
        if not token.startswith("#"):
            yield token, position
        position += len(token)
        tokenizer.NextToken()


class _Reader:
    def __init__(self, text: str) -> None:
        self._tokens = _tokens(text)
        self._token, self._start = next(self._tokens, ("", 0))
        self._end = 0  # of the last token taken

    def fields(self, until: str, depth: int) -> list[Field]:
        if depth > _MAX_DEPTH:
            raise TextError(self._start, "messages are nested too deeply")
        found = []
        while self._token != until:
            if not self._token:
                raise self._expected(f'"{until}"')
            current = Field(start=self._start, name=self._name())
            self._skip(":")
            self._values(current, depth)
            current.end = self._end
            found.append(current)
            self._skip(",", ";")
        return found

    def _name(self) -> str:
        if not self._skip("["):
            if not self._token.isidentifier():
                raise self._expected("a field name")
            return self._take()
        parts = []
        while not self._skip("]"):
            if not (self._token[:1].isalpha() or self._token in (".", "/")):
                raise self._expected('"]"')
            parts.append(self._take())
        return "".join(parts)

    def _values(self, current: Field, depth: int) -> None:
        if not self._skip("["):
            self._value(current, depth)
            return
        while not self._skip("]"):
            self._value(current, depth)
            self._skip(",")

    def _value(self, current: Field, depth: int) -> None:
        if self._token in _CLOSING:
            current.fields += self.fields(until=_CLOSING[self._take()], depth=depth + 1)
            self._take()
        elif self._token.startswith(_QUOTES):
            while self._token.startswith(_QUOTES):
                if len(self._token) < 2 or self._token[-1] != self._token[0]:
                    raise TextError(self._start, "a string has no closing quote")
                current.tokens.append(self._take())
        elif self._token.lstrip("+-.")[:1].isalnum():
            current.tokens.append(self._take())
        else:
            raise self._expected(f"a value for {current.name}")

    def _take(self) -> str:
        token, self._end = self._token, self._start + len(self._token)
        self._token, self._start = next(self._tokens, ("", self._end))
        return token

    def _skip(self, *tokens: str) -> bool:
        return self._token in tokens and bool(self._take())

    def _expected(self, what: str) -> TextError:
        found = repr(self._token) if self._token else "the end of the file"
        return TextError(self._start, f"expected {what}, found {found}")
