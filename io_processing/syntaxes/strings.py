"""Quoted strings: where they end, and what their escapes mean."""

import re

from io_processing.symbols.cursor import Cursor, Reading
from io_processing.symbols.lexer import is_tag
from io_processing.syntaxes.base import BrokenCall

_ESCAPE = re.compile(
    r"""\\(?:
        (?P<shared> ["'\\bfnrt] | u[0-9a-fA-F]{4} | x[0-9a-fA-F]{2} | U[0-9a-fA-F]{8} )
      | (?P<python> [av\n] | [0-3][0-7]{2} | [0-7]{1,2} | N\{[\w -]{1,100}\} )
      | /
    )""",
    re.VERBOSE | re.ASCII,
)


def read_body(cursor: Cursor) -> Reading[str]:
    """From an opening quote to its closing one. Tags in between are text. Raises BrokenCall if the reply ends first."""
    quote = yield from cursor.take()
    has_escapes = not is_tag(quote)
    is_triple = has_escapes and (yield from cursor.take_exactly([quote, quote]))
    closer = [quote] * (3 if is_triple else 1)
    start = cursor.position
    while True:
        yield from cursor.take_while(lambda symbol: symbol != quote and symbol != "\\")
        if (yield from cursor.sees(closer)):
            body = cursor.text_since(start)
            cursor.position += len(closer)
            return body
        if not (symbol := (yield from cursor.take())):
            raise BrokenCall
        if symbol == "\\" and has_escapes:
            yield from cursor.take()


def unescape(body: str, *, python: bool) -> str:
    r"""A backslash that starts no escape, as in `\d`, stays, as it does in Python."""

    def meaning(escape: re.Match[str]) -> str:
        if not escape.lastgroup:
            return escape[0] if python else "/"
        if escape["python"] and not python:
            raise BrokenCall  # In JSON, "C:\apps" and "(a)\1" hardly mean the control characters that Python reads.
        try:
            return escape[0].encode().decode("unicode_escape")
        except UnicodeDecodeError:
            raise BrokenCall from None

    text = _ESCAPE.sub(meaning, body)
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")  # joins surrogate pairs
