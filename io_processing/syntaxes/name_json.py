"""`[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}`: a name, a tag and a JSON object."""

from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.ebnf.characters import WORD
from io_processing.ebnf.notation import space
from io_processing.ebnf.rules import NEVER, Row, Rules, literal
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.syntaxes import slips
from io_processing.syntaxes.base import Attempt, BrokenCall, Syntax, read_name

_LONGEST_ID = 32


@dataclass(frozen=True, kw_only=True)
class NameJson(Syntax):
    """A call is `call_start NAME [id_start ID] arguments_start JSON call_end`."""

    arguments_start: str
    id_start: str = ""

    @property
    def inner_tags(self) -> tuple[str, ...]:
        return self.id_start, self.arguments_start

    def read_call(self, cursor: Cursor, attempt: Attempt) -> Reading[ToolCall]:
        yield from slips.skip_tags(cursor, self.call_start)
        name = yield from read_name(cursor, attempt)
        if (yield from slips.skip_tags(cursor, self.id_start)):
            # Models repeat their ids, so the call gets a fresh one.
            yield from cursor.take_while(lambda symbol: len(symbol) == 1 and symbol != "{")
        tags = yield from slips.skip_tags(cursor, *self.inner_tags)
        if not tags and not (yield from slips.sees_arguments(cursor, name, attempt)):
            raise BrokenCall
        attempt.repaired |= tags != 1
        return (yield from slips.read_json_arguments(cursor, name, attempt))

    def write_call(self, call: ToolCall) -> str:
        return call.name + self.arguments_start + call.arguments

    def call_rule(self, rules: Rules, name: str, arguments: Row) -> Row:
        call_id = literal(self.id_start) + rules.repeat(WORD.row, 1, _LONGEST_ID) if self.id_start else NEVER
        head = literal(self.call_start + name) + rules.optional(call_id) + literal(self.arguments_start)
        return head + space(rules) + arguments + literal(self.call_end)
