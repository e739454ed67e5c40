"""A position in a reply that is still being written.

Code that reads a reply is a generator, which yields whenever it needs a symbol that has not arrived. So it is
written as if the whole reply were there, with `yield from` before each step that may have to wait.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from copy import copy
from typing import TypeVar

from io_processing.symbols.lexer import Hidden, is_blank

T = TypeVar("T")
Reading = Generator[None, None, T]
Tap = Callable[[str], None]  # is given text as soon as it has been read

END = ""
MAX_HELD = 8_000_000
"""The longest call, in characters. A reader that holds this many sees the reply as cut there."""


class Cursor:
    """Symbols that have been read stay held until `release`. Until then, set `position` back to read them again."""

    def __init__(self, symbols: Iterable[str] = ()) -> None:
        self.position = 0
        self._symbols = list(symbols)
        self._released = 0
        self._closed = False
        self._cut = False

    def extend(self, symbols: Iterable[str]) -> None:
        self._symbols += symbols

    def close(self, *, cut: bool) -> None:
        self._closed, self._cut = True, cut

    def fork(self) -> "Cursor":
        """A second position in the same reply. It sees the symbols that arrive, and waits for ever at their end."""
        return copy(self)

    @property
    def at_stop(self) -> bool:
        """Whether the model chose to end its turn here."""
        return self._closed and not self._cut and self.position == len(self._symbols)

    def peek(self, ahead: int = 0) -> Reading[str]:
        """The next symbol, or END."""
        index = self.position + ahead
        if index - self._released >= MAX_HELD:
            return END
        while index >= len(self._symbols):
            if self._closed:
                return END
            yield
        return self._symbols[index]

    def take(self) -> Reading[str]:
        if symbol := (yield from self.peek()):
            self.position += 1
        return symbol

    def take_while(self, test: Callable[[str], bool], tap: Tap | None = None) -> Reading[str]:
        start = self.position
        while (symbol := (yield from self.peek())) and test(symbol):
            arrived = self.position
            self.skip_arrived(test)
            if tap:
                tap(self.text_since(arrived))
        return self.text_since(start)

    def skip_arrived(self, test: Callable[[str], bool]) -> None:
        """Like `take_while`, but it does not wait for more."""
        symbols, position = self._symbols, self.position
        limit = min(len(symbols), self._released + MAX_HELD)
        while position < limit and test(symbols[position]):
            position += 1
        self.position = position

    def sees(self, symbols: Sequence[str]) -> Reading[bool]:
        """Whether these symbols are next. A plain string stands for its characters."""
        for ahead, symbol in enumerate(symbols):
            if (yield from self.peek(ahead)) != symbol:
                return False
        return True

    def take_exactly(self, symbols: Sequence[str]) -> Reading[bool]:
        if seen := (yield from self.sees(symbols)):
            self.position += len(symbols)
        return seen

    def upcoming(self) -> Reading[str]:
        """The next symbol that is not blank, or END."""
        start = self.position
        symbol = yield from self._past_blanks()
        self.position = start
        return symbol

    def accept(self, *choices: str) -> Reading[str]:
        """Take the upcoming symbol and the blanks before it, if it is one of `choices`. Otherwise give ""."""
        start = self.position
        if any(choices) and (symbol := (yield from self._past_blanks())) and symbol in choices:
            self.position += 1
            return symbol
        self.position = start
        return ""

    def _past_blanks(self) -> Reading[str]:
        while is_blank(symbol := (yield from self.peek())):
            self.position += 1
        return symbol

    def text_since(self, start: int) -> str:
        return "".join(self._symbols[start : self.position])

    def back_to(self, symbol: str) -> bool:
        """Return to the first `symbol` that is held, if there is one."""
        try:
            self.position = self._symbols.index(symbol, self._released, self.position)
        except ValueError:
            return False
        return True

    def release(self) -> str:
        """Let go of what has been read, and give it as prose."""
        held, self._released = self._symbols[self._released : self.position], self.position
        return "".join([symbol for symbol in held if not isinstance(symbol, Hidden)])
