"""`[get_weather(city="Oslo"), get_time()]`: keyword arguments with literal values."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.ebnf.notation import Notation
from io_processing.ebnf.quoting import DOUBLE_QUOTES, Quoting
from io_processing.ebnf.rules import Row, Rules, literal
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.syntaxes import literals, slips
from io_processing.syntaxes.base import Attempt, BrokenCall, NoCall, Syntax, read_name
from io_processing.syntaxes.previews.literal import with_arguments_preview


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
            scanning = literals.scan(cursor, literals.PYTHON)
            tokens = yield from with_arguments_preview(scanning, cursor, attempt, name, literals.PYTHON)
            return slips.call_with(name, literals.parse_keywords(tokens), attempt)
        except BrokenCall:
            if attempt.bare and name not in attempt.tools:
                raise NoCall from None  # an answer such as [sin(x), cos(x)]
            raise

    def write_call(self, call: ToolCall) -> str:
        keywords = ", ".join(f"{key}={value!r}" for key, value in json.loads(call.arguments).items())
        return f"{call.name}({keywords})"

    @property
    def notation(self) -> Notation:
        values = Notation(quotings=(DOUBLE_QUOTES, Quoting("'")), python_words=True)
        return Notation(brackets="()", colon="=", bare_keys=True, members=values)

    def call_rule(self, rules: Rules, name: str, arguments: Row) -> Row:
        return literal(name) + arguments

    def lookalike_rule(self, rules: Rules, stops: Collection[str]) -> Row:
        return rules.text_without([*stops, "(", "]"]) + rules.optional(literal("]") + rules.text_without(stops))
