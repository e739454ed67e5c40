"""`[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}`: a name, a tag and a JSON object."""

from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.ebnf.characters import WORD
from io_processing.ebnf.notation import space
from io_processing.ebnf.rules import NEVER, Row, Rules, literal
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.syntaxes import labels, slips
from io_processing.syntaxes.base import Attempt, BrokenCall, Opening, Syntax

_LONGEST_ID = 32


@dataclass(frozen=True, kw_only=True)
class NameJson(Syntax):
    """A call is `call_start NAME [id_start ID] arguments_start JSON margin call_end`.

    `name_label` shows how NAME is written, with {} in its place.
    """

    arguments_start: str
    id_start: str = ""
    name_label: str = "{}"
    margin: str = ""  # blanks and punctuation, such as the end of a code fence

    @property
    def inner_tags(self) -> tuple[str, ...]:
        return self.id_start, self.arguments_start

    def read_call(self, cursor: Cursor, attempt: Attempt) -> Reading[ToolCall]:
        yield from slips.skip_tags(cursor, self.call_start)
        name = yield from labels.read_name(cursor, self.name_label, attempt)
        if (yield from slips.skip_tags(cursor, self.id_start)):
            # Models repeat their ids, so the call gets a fresh one.
            yield from cursor.take_while(lambda symbol: len(symbol) == 1 and symbol != "{")
        tags = yield from slips.skip_tags(cursor, *self.inner_tags)
        if self.arguments_start and not tags and not (yield from slips.sees_arguments(cursor, name, attempt)):
            raise BrokenCall
        attempt.repaired |= tags != bool(self.arguments_start)
        return (yield from slips.read_json_arguments(cursor, name, attempt))

    def continue_block(self, cursor: Cursor, opening: Opening) -> Reading[bool]:
        if margin := self.margin.strip():
            start = cursor.position
            yield from cursor.take_while(str.isspace)
            if not (yield from cursor.take_exactly(margin)):
                cursor.position = start
        return (yield from super().continue_block(cursor, opening))

    def write_call(self, call: ToolCall) -> str:
        return labels.write(self.name_label, call.name) + self.arguments_start + call.arguments + self.margin

    def call_rule(self, rules: Rules, name: str, arguments: Row) -> Row:
        call_id = literal(self.id_start) + rules.repeat(WORD.row, 1, _LONGEST_ID) if self.id_start else NEVER
        head = literal(self.call_start) + labels.rule(rules, self.name_label, literal(name)) + rules.optional(call_id)
        return head + literal(self.arguments_start) + space(rules) + arguments + literal(self.margin + self.call_end)
