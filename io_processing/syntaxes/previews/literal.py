"""Previews arguments that are written as JSON, as Python literals or in Gemma's notation.

A syntax scans those to their end before it judges them. So a second reader, on a cursor of its own, follows the same
symbols and feeds the preview. It cannot change what the first one finds.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from io_processing.symbols.cursor import Cursor, Reading
from io_processing.symbols.lexer import is_blank
from io_processing.syntaxes import literals, strings
from io_processing.syntaxes.base import Attempt, BrokenCall
from io_processing.syntaxes.literals import Lexicon
from io_processing.syntaxes.previews.preview import Preview

T = TypeVar("T")


def with_preview(
    reading: Reading[T], cursor: Cursor, attempt: Attempt, follow: Callable[[Cursor], Reading[None]]
) -> Reading[T]:
    """`reading`, with `follow` catching up each time that it waits."""
    return _alongside(reading, follow(cursor.fork())) if attempt.audience else reading


def with_arguments_preview(
    reading: Reading[T], cursor: Cursor, attempt: Attempt, name: str, lexicon: Lexicon = literals.LENIENT_JSON
) -> Reading[T]:
    """For a `reading` that begins at the arguments of `name`."""
    return with_preview(reading, cursor, attempt, lambda own: follow_arguments(own, name, attempt, lexicon))


def follow_arguments(cursor: Cursor, name: str, attempt: Attempt, lexicon: Lexicon) -> Reading[None]:
    if opener := (yield from cursor.accept("{", "(")):
        preview = Preview(name, attempt)
        preview.start()
        if preview.is_on:
            yield from _Follower(cursor, lexicon, preview).members(opener, depth=1)


def read_key(cursor: Cursor, lexicon: Lexicon, *, sign: str = ":") -> Reading[str]:
    """A key, and the sign after it."""
    key = literals.parse_key((yield from literals.scan(cursor, lexicon)), lexicon, is_keyword=sign == "=")
    if not (yield from cursor.accept(sign)):
        raise BrokenCall
    return key


def _alongside(reading: Reading[T], follower: Reading[None]) -> Reading[T]:
    while True:
        try:
            next(reading)
        except StopIteration as read:
            result: T = read.value
            return result
        with suppress(BrokenCall):  # which ends the follower, and is no verdict on the call
            next(follower, None)
        yield


class _Follower:
    def __init__(self, cursor: Cursor, lexicon: Lexicon, preview: Preview) -> None:
        self._cursor, self._lexicon, self._preview = cursor, lexicon, preview

    def members(self, opener: str, *, depth: int) -> Reading[None]:
        """After the opening bracket. Only a first key tells a nested object from a set."""
        closer, sign = (")", "=") if opener == "(" else ("}", ":")
        is_open = depth == 1
        while not (yield from self._cursor.accept(closer)):
            key = yield from read_key(self._cursor, self._lexicon, sign=sign)
            if not is_open:
                self._preview.open("{}")
            is_open = True
            self._preview.key(key)
            yield from self._item(closer, depth)
        if not is_open:
            self._preview.value({})
        elif depth > 1:
            self._preview.close()

    def _item(self, closer: str, depth: int) -> Reading[None]:
        yield from self._value(depth)
        if not (yield from self._cursor.accept(",")) and (yield from self._cursor.upcoming()) != closer:
            raise BrokenCall

    def _value(self, depth: int) -> Reading[None]:
        cursor, lexicon, preview = self._cursor, self._lexicon, self._preview
        yield from cursor.take_while(is_blank)
        if depth == literals.MAX_DEPTH:
            raise BrokenCall
        if (yield from cursor.take_exactly("{")):
            yield from self.members("{", depth=depth + 1)
        elif (yield from cursor.take_exactly("[")):
            preview.open("[]")
            while not (yield from cursor.accept("]")):
                yield from self._item("]", depth + 1)
            preview.close()
        else:
            tap = self._string_tap((yield from cursor.peek()))
            preview.value(literals.parse((yield from literals.scan(cursor, lexicon, tap)), lexicon))

    def _string_tap(self, symbol: str) -> Callable[[str], None] | None:
        """What shows the body of the string that opens with `symbol`, if one does."""
        if symbol in ('"', "'"):
            body = strings.GrowingBody(symbol, python=self._lexicon.python_escapes or symbol == "'")
            return lambda text: self._preview.text(body.extend(text))
        return self._preview.text if symbol == self._lexicon.quote_tag else None
