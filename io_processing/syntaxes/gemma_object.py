"""`call:get_weather{city:<|"|>Oslo<|"|>,days:3}`: bare keys, and strings between quote tags with no escapes."""

import json
from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.ebnf.notation import Notation
from io_processing.ebnf.quoting import Quoting
from io_processing.ebnf.rules import Row, Rules, literal
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.symbols.lexer import is_blank
from io_processing.syntaxes import literals, slips
from io_processing.syntaxes.base import Attempt, BrokenCall, Syntax, read_name
from io_processing.syntaxes.previews.literal import with_arguments_preview


@dataclass(frozen=True, kw_only=True)
class GemmaObject(Syntax):
    quote: str

    first_characters = "call:"

    @property
    def inner_tags(self) -> tuple[str, ...]:
        return (self.quote,)

    def read_call(self, cursor: Cursor, attempt: Attempt) -> Reading[ToolCall]:
        yield from cursor.take_while(is_blank)
        yield from cursor.take_exactly(self.first_characters)
        attempt.repaired |= yield from cursor.take_exactly(self.first_characters)  # doubled
        name = yield from read_name(cursor, attempt)
        upcoming = yield from cursor.upcoming()
        if upcoming and upcoming == self.end:
            return slips.call_with(name, None, attempt)
        if upcoming != "{":
            raise BrokenCall
        lexicon = literals.Lexicon(punctuation="{}[],:", bare_keys=True, quote_tag=self.quote)
        tokens = yield from with_arguments_preview(literals.scan(cursor, lexicon), cursor, attempt, name, lexicon)
        return slips.call_with(name, literals.parse(tokens, lexicon), attempt)

    def write_call(self, call: ToolCall) -> str:
        return self.first_characters + call.name + self._written(json.loads(call.arguments))

    @property
    def notation(self) -> Notation:
        return Notation(quotings=(Quoting(self.quote, stops=(self.quote,), has_escapes=False),), bare_keys=True)

    def call_rule(self, rules: Rules, name: str, arguments: Row) -> Row:
        return literal(self.first_characters + name) + arguments

    def _written(self, value: object) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._written(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._written, value)) + "]"
        return self.quote + value + self.quote if isinstance(value, str) else json.dumps(value)
