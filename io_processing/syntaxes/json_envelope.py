"""`{"name": "get_weather", "arguments": {"city": "Oslo"}}`, alone or in an array."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.ebnf.characters import DIGIT
from io_processing.ebnf.notation import JSON, gap
from io_processing.ebnf.rules import EMPTY, Row, Rules, literal
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.syntaxes import labels, literals, slips
from io_processing.syntaxes.base import ARGUMENT_KEYS, LOOSE_ARGUMENT_KEYS, Attempt, BrokenCall, NoCall, Syntax
from io_processing.syntaxes.parameter_types import ParameterTypes
from io_processing.syntaxes.previews.literal import follow_arguments, read_key, with_preview

_LABEL_KEYS = {"name", "id", "type"}


@dataclass(frozen=True, kw_only=True)
class JsonEnvelope(Syntax):
    arguments_key: str = "arguments"
    name_key: str = "name"  # "": the name is the key of the arguments, as in {"get_weather": {"city": "Oslo"}}
    id_key: str = ""  # of an id or a number that the model writes first or last; the call gets a fresh one

    first_characters = "{"
    reads_arrays = True

    def read_call(self, cursor: Cursor, attempt: Attempt) -> Reading[ToolCall]:
        yield from cursor.accept(self.call_start)
        try:
            reading = literals.read_json(cursor, attempt)
            envelope = yield from with_preview(reading, cursor, attempt, lambda own: self._follow(own, attempt))
            return JsonEnvelope()._open(self._with_usual_keys(envelope, attempt), attempt)
        except BrokenCall:
            if attempt.bare:
                raise NoCall from None  # an answer that happens to be JSON
            raise

    def write_call(self, call: ToolCall) -> str:
        name = json.dumps(call.name, ensure_ascii=False)
        key = f'"{self.name_key}": {name}, "{self.arguments_key}"' if self.name_key else name
        return f"{{{key}: {call.arguments}}}"

    def call_rule(self, rules: Rules, name: str, arguments: Row) -> Row:
        def member(key: str, value: Row) -> Row:
            return JSON.member(rules, JSON.key(rules, key), value)

        comma = JSON.comma(rules)
        label = rules.optional(member("type", JSON.constant(rules, "function")) + comma)
        if self.name_key:
            members = member(self.name_key, JSON.constant(rules, name)) + comma + member(self.arguments_key, arguments)
        else:
            label, members = EMPTY, member(name, arguments)
        if self.id_key:
            quoted = literal('"') + labels.word(rules) + literal('"')
            call_id = member(self.id_key, rules.choice(quoted, rules.repeat(DIGIT.row, 1, 4)))
            members = rules.named(members)
            members = rules.choice(members, call_id + comma + members, members + comma + call_id)
        call_start = literal(self.call_start) + gap(rules) if self.call_start else EMPTY
        call_end = gap(rules) + literal(self.call_end) if self.call_end else EMPTY
        return call_start + JSON.object(rules, label + members) + call_end

    def lookalike_rule(self, rules: Rules, stops: Collection[str]) -> Row:
        keys = {*ARGUMENT_KEYS, self.arguments_key}
        return rules.text_without([*stops, *(quote + key + quote for key in keys for quote in "\"'")])

    def _follow(self, cursor: Cursor, attempt: Attempt) -> Reading[None]:
        """Preview the arguments, if the name stands before them."""
        name: literals.Value = None
        more = yield from cursor.accept("{")
        while more:
            key = yield from read_key(cursor, literals.LENIENT_JSON)
            if not self.name_key or key in (self.arguments_key, *ARGUMENT_KEYS):
                name = name if self.name_key else key
                if isinstance(name, str):
                    yield from follow_arguments(cursor, name.strip(), attempt, literals.LENIENT_JSON)
                return
            value = literals.parse((yield from literals.scan(cursor)))
            name = value if key == self.name_key else name
            more = yield from cursor.accept(",")

    def _with_usual_keys(self, envelope: literals.Value, attempt: Attempt) -> literals.Value:
        if not isinstance(envelope, dict):
            return envelope
        if not self.name_key:
            name = next(iter(envelope), "")
            is_own = len(envelope) == 1 and isinstance(envelope[name], dict)
            return {"name": name, "arguments": envelope[name]} if is_own else envelope
        usual = {self.name_key: "name", self.arguments_key: "arguments", self.id_key or "id": "id"}
        renamed = {usual.get(key, key): value for key, value in envelope.items()}
        if len(renamed) < len(envelope):  # it has both keys, and one value would be lost
            raise BrokenCall
        attempt.repaired |= self.arguments_key not in envelope
        return renamed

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
