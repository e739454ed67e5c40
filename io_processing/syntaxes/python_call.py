"""`[get_weather(city="Oslo"), get_time()]`: keyword arguments with literal values."""

from collections.abc import Collection
from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.grammar.notation import Notation
from io_processing.grammar.rules import Row, Rules, literal
from io_processing.grammar.strings import DOUBLE_QUOTES, Quoting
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

    @property
    def notation(self) -> Notation:
        values = Notation(quotings=(DOUBLE_QUOTES, Quoting("'")), python_words=True)
        return Notation(brackets="()", colon="=", bare_keys=True, members=values)

    def call_rule(self, rules: Rules, name: str, arguments: Row) -> Row:
        return literal(name) + arguments

    def lookalike_rule(self, rules: Rules, stops: Collection[str]) -> Row:
        return rules.text_without([*stops, "(", "]"]) + rules.optional(literal("]") + rules.text_without(stops))
