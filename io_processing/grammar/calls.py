"""The rules of each syntax."""

from collections.abc import Collection
from dataclasses import dataclass

from io_processing.grammar.characters import WORD
from io_processing.grammar.notation import JSON, Notation, gap, space
from io_processing.grammar.rules import EMPTY, NEVER, Row, Rules, literal
from io_processing.grammar.strings import DOUBLE_QUOTES, Quoting
from io_processing.syntaxes import Channels, GemmaObject, JsonEnvelope, NameJson, PythonCall, XmlParameters
from io_processing.syntaxes.base import Syntax


def notation(self: Syntax) -> Notation:
    match self:
        case PythonCall():
            values = Notation(quotings=(DOUBLE_QUOTES, Quoting("'")), python_words=True)
            return Notation(brackets="()", colon="=", bare_keys=True, members=values)
        case GemmaObject():
            return Notation(quotings=(Quoting(self.quote, (self.quote,), has_escapes=False),), bare_keys=True)
        case XmlParameters():
            # Either of the last two would show the reader that the value's end tag is missing.
            stops = self.value_end, self.key_start + self.key_label.partition("{}")[0], self.call_end
            values = Notation(quotings=(Quoting("", stops, has_escapes=False),), python_words=True, members=JSON)
            return _Parameters(syntax=self, bare_keys=True, members=values)
    return JSON


@dataclass(frozen=True, kw_only=True)
class _Parameters(Notation):
    syntax: XmlParameters

    def comma(self, rules: Rules) -> Row:
        return gap(rules)

    def object(self, rules: Rules, members: Row, *, or_empty: bool = False) -> Row:
        return gap(rules) + rules.choice(members + gap(rules), EMPTY if or_empty else NEVER)

    def member(self, rules: Rules, key: Row, value: Row) -> Row:
        tags = self.syntax
        before, _, after = tags.key_label.partition("{}")
        head = literal(tags.key_start + before) + key + literal(after + tags.key_end)
        head += gap(rules) + literal(tags.value_start) if tags.value_start else EMPTY
        return head + literal(tags.margin) + value + literal(tags.margin + tags.value_end)


def call_rule(self: Syntax, rules: Rules, name: str, arguments: Row) -> Row:
    match self:
        case JsonEnvelope():

            def member(key: str, value: Row) -> Row:
                return JSON.member(rules, JSON.key(rules, key), value)

            comma = JSON.comma(rules)
            label = rules.optional(member("type", JSON.constant(rules, "function")) + comma)
            members = label + member("name", JSON.constant(rules, name)) + comma + member(self.arguments_key, arguments)
            return JSON.object(rules, members)
        case NameJson():
            call_id = literal(self.id_start) + rules.repeat(WORD.row, 1, 32) if self.id_start else NEVER
            head = literal(self.call_start + name) + rules.optional(call_id) + literal(self.arguments_start)
            return head + space(rules) + arguments + literal(self.call_end)
        case PythonCall():
            return literal(name) + arguments
        case GemmaObject():
            return literal(self.first_characters + name) + arguments
        case XmlParameters():
            return literal(self.call_start + self.name_label.format(name)) + arguments + literal(self.call_end)
    raise NotImplementedError


def block_rule(self: Syntax, rules: Rules, call: Row, *, several: bool, forced: bool, bare: bool = False) -> Row:
    separator = literal((self.separator or "").strip()) + gap(rules)
    items = rules.separated(call, JSON.comma(rules), None if several else 1)
    plain = rules.separated(call, separator, None if several and self.separator is not None else 1)
    array = JSON.array(rules, items, or_empty=not (forced or bare or self.start.isalpha()))
    inside = rules.choice(
        array if self.reads_arrays and (self.array or self.end) else NEVER, NEVER if self.array else plain
    )
    if bare or not self.start:
        return inside
    end = gap(rules) + literal(self.end) if self.end else EMPTY
    block = literal(self.start) + gap(rules) + inside + end
    return rules.choice(block, inside + rules.optional(end)) if self.call_start and not forced else block


def unlike_bare_call(self: Syntax, rules: Rules, stops: Collection[str]) -> Row:
    if isinstance(self, PythonCall):
        return rules.text_without([*stops, "(", "]"]) + rules.optional(literal("]") + rules.text_without(stops))
    return rules.text_without(
        [*stops, *(quote + key + quote for key in ("arguments", "parameters") for quote in "\"'")]
    )


def call_headers(self: Channels, rules: Rules, name: str) -> Row:
    before, _, content_type = self.call_header.partition("{}")
    channel, to, prefix = before.partition(" to=")
    recipient = to + prefix + name
    places = [channel + recipient, recipient + channel]
    return rules.one_of(places) + rules.one_of([content_type, content_type.replace(self.constrain, ""), ""])


def content_headers(self: Channels) -> list[str]:
    return [self.content_header, self.call_header.partition(" to=")[0]]
