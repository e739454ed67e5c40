"""Writes calls as each family does, from nothing but the family's description."""

import json

from io_processing.syntaxes import Channels, GemmaObject, JsonEnvelope, NameJson, PythonCall, XmlParameters


def write_calls(model, calls):
    """`calls` are (name, arguments) pairs. Tags that have a token are marked as tokens."""
    return _Writer(model.control).reply(model.format.family.syntax, calls)


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


class _Writer:
    def __init__(self, tokens):
        self._tokens = tokens

    def tag(self, text):
        return f"⟦{text}⟧" if text in self._tokens else text

    def reply(self, syntax, calls):
        if isinstance(syntax, Channels):
            turn = f"{self.tag(syntax.end)}{self.tag(syntax.start)}assistant"
            return turn.join(self.message(syntax, call) for call in calls)
        blocks = [[call] for call in calls] if syntax.separator is None else [calls]
        return syntax.gap.join(self.block(syntax, block) for block in blocks)

    def message(self, syntax, call):
        header = syntax.call_header.format(call[0])
        for tag in syntax.header_tags:
            header = header.replace(tag, self.tag(tag))
        return (
            header + self.tag(syntax.message) + (self.block(syntax.body, [call]) if syntax.body else as_json(call[1]))
        )

    def block(self, syntax, calls):
        written = (self.tag(syntax.call_start) + self.call(syntax, *call) + self.tag(syntax.call_end) for call in calls)
        body = (syntax.separator or "").join(written)
        body = f"[{body}]" if syntax.array else body
        return self.tag(syntax.start) + syntax.padding + body + syntax.padding + self.tag(syntax.end)

    def call(self, syntax, name, arguments):
        match syntax:
            case JsonEnvelope():
                return as_json({"name": name, syntax.arguments_key: arguments})
            case NameJson():
                return name + self.tag(syntax.arguments_start) + as_json(arguments)
            case PythonCall():
                return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
            case GemmaObject():
                return syntax.first_characters + name + self.gemma_value(self.tag(syntax.quote), arguments)
            case XmlParameters():
                parameters = "".join(self.parameter(syntax, *item) for item in arguments.items())
                return syntax.name_label.format(name) + syntax.line_break + parameters

    def gemma_value(self, quote, value):
        match value:
            case dict():
                return "{" + ",".join(f"{key}:{self.gemma_value(quote, item)}" for key, item in value.items()) + "}"
            case list():
                return "[" + ",".join(self.gemma_value(quote, item) for item in value) + "]"
        return quote + value + quote if isinstance(value, str) else as_json(value)

    def parameter(self, syntax, key, value):
        text = value if isinstance(value, str) else as_json(value)
        if syntax.cdata and set(text) & set("<&\n"):
            text = f"<![CDATA[{text}]]>"
        label = self.tag(syntax.key_start) + syntax.key_label.format(key)
        if syntax.key_end:
            label += self.tag(syntax.key_end) + syntax.line_break + self.tag(syntax.value_start)
        return label + syntax.margin + text + syntax.margin + self.tag(syntax.value_end) + syntax.line_break
