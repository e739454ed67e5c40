"""`[get_weather(city="Oslo"), get_time()]`: keyword arguments with literal values."""

from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.output.cursor import Cursor, Reading
from io_processing.syntaxes import literals
from io_processing.syntaxes.base import Attempt, BrokenCall, NoCall, Syntax, read_name


@dataclass(frozen=True, kw_only=True)
class PythonCall(Syntax):
    """Python's own parser will not do: it refuses names with `-` and keys such as `from`, and it rounds numbers."""

    array: bool = True
    separator: str | None = ", "

    reads_arrays = True

    def read_call(self, cursor: Cursor, attempt: Attempt) -> Reading[ToolCall]:
        name = yield from read_name(cursor, attempt)
        if (yield from cursor.peek()) != "(":
            raise NoCall
        try:
            arguments = literals.parse_keywords((yield from literals.scan(cursor, literals.PYTHON)))
        except BrokenCall:
            if attempt.bare and name not in attempt.tools:
                raise NoCall from None  # an answer such as [sin(x), cos(x)]
            raise
        return ToolCall(name, literals.to_json(arguments))
