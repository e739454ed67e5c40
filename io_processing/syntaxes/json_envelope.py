"""`{"name": "get_weather", "arguments": {"city": "Oslo"}}`, alone or in an array."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.ebnf.notation import JSON
from io_processing.ebnf.rules import Row, Rules
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.syntaxes import literals, slips
from io_processing.syntaxes.base import Attempt, BrokenCall, NoCall, Syntax
from io_processing.syntaxes.parameter_types import ParameterTypes
from io_processing.syntaxes.slips import ARGUMENT_KEYS, LOOSE_ARGUMENT_KEYS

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
        return rules.text_without([*stops, *(quote + key + quote for key in ARGUMENT_KEYS for quote in "\"'")])

    def _open(self, envelope: literals.Value, attempt: Attempt) -> ToolCall:
        if not isinstance(envelope, dict):
            raise BrokenCall
        name = envelope.get("name")
        if not isinstance(name, str) or not (name := name.strip()) or not name.isprintable():
            raise BrokenCall
        others = envelope.keys() - _LABEL_KEYS
        loose_keys = () if attempt.own_form_only else LOOSE_ARGUMENT_KEYS
        match [key for key in ARGUMENT_KEYS if key in envelope]:
            case [key]:
                arguments = literals.as_object(envelope[key], attempt)
                strays = others - {key} - arguments.keys()
                if any(envelope[stray] for stray in strays.intersection(LOOSE_ARGUMENT_KEYS)):
                    raise BrokenCall
            case [] if not attempt.bare and len(others) <= 1 and others.issubset(loose_keys):
                key = next(iter(others), "")
                arguments = literals.as_object(envelope.get(key), attempt)
                strays = envelope.keys() - {"name"} if not key else others
            case _:
                raise BrokenCall
        # A parameter of the tool that has strayed into the envelope would be lost.
        if strays and not strays.isdisjoint(ParameterTypes.of(name, attempt).names):
            raise BrokenCall
        attempt.repaired |= key != self.arguments_key
        return slips.call_with(name, arguments, attempt)


def calls_in(value: literals.Value, attempt: Attempt) -> list[ToolCall]:
    """The calls of an envelope or an array of them, also wrapped as OpenAI's API does it. Raises BrokenCall."""
    if isinstance(value, dict) and value.keys() == {"tool_calls"}:
        value = value["tool_calls"]
    calls = []
    for envelope in value if isinstance(value, list) and value else [value]:
        if isinstance(envelope, dict) and envelope.keys() - {"id", "type"} == {"function"}:
            envelope = envelope["function"]
        calls.append(JsonEnvelope()._open(envelope, attempt))
    return calls
