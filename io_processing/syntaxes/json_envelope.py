"""`{"name": "get_weather", "arguments": {"city": "Oslo"}}`, alone or in an array."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.ebnf.notation import JSON
from io_processing.ebnf.rules import Row, Rules
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.syntaxes import literals
from io_processing.syntaxes.base import Attempt, BrokenCall, NoCall, Syntax

_ARGUMENT_KEYS = ("arguments", "parameters")
_LABEL_KEYS = {"name", "id", "type"}


@dataclass(frozen=True, kw_only=True)
class JsonEnvelope(Syntax):
    arguments_key: str = "arguments"

    first_characters = "{"
    reads_arrays = True

    def read_call(self, cursor: Cursor, attempt: Attempt) -> Reading[ToolCall]:
        try:
            return self._open((yield from literals.read_json(cursor, attempt)), attempt)
        except BrokenCall:
            if attempt.bare:
                raise NoCall from None  # an answer that happens to be JSON
            raise

    def write_call(self, call: ToolCall) -> str:
        return f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "{self.arguments_key}": {call.arguments}}}'

    def call_rule(self, rules: Rules, name: str, arguments: Row) -> Row:
        def member(key: str, value: Row) -> Row:
            return JSON.member(rules, JSON.key(rules, key), value)

        comma = JSON.comma(rules)
        label = rules.optional(member("type", JSON.constant(rules, "function")) + comma)
        members = member("name", JSON.constant(rules, name)) + comma + member(self.arguments_key, arguments)
        return JSON.object(rules, label + members)

    def lookalike_rule(self, rules: Rules, stops: Collection[str]) -> Row:
        return rules.text_without([*stops, *(quote + key + quote for key in _ARGUMENT_KEYS for quote in "\"'")])

    def _open(self, envelope: literals.Value, attempt: Attempt) -> ToolCall:
        if not isinstance(envelope, dict):
            raise BrokenCall
        name = envelope.get("name")
        if not isinstance(name, str) or not (name := name.strip()) or not name.isprintable():
            raise BrokenCall
        match [key for key in _ARGUMENT_KEYS if key in envelope]:
            case [key]:
                attempt.repaired |= key != self.arguments_key
                return ToolCall(name, literals.as_arguments(envelope[key], attempt))
            # Any other key may be an argument that has strayed, and sending {} would lose it.
            case [] if not attempt.bare and envelope.keys() <= _LABEL_KEYS:
                return ToolCall(name, literals.as_arguments(None, attempt))
        raise BrokenCall
