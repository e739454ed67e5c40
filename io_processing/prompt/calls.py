"""Write calls as a family's models do, for the built-in tool prompt and for templates that drop past calls.

The layout comes from the family's own data, so a new family needs nothing here.
"""

import json
from collections.abc import Sequence
from typing import Any

from io_processing.conversation import ToolCall
from io_processing.syntaxes import Channels, GemmaObject, JsonEnvelope, NameJson, PythonCall, XmlParameters
from io_processing.syntaxes.base import Syntax

WRITABLE = (Channels, GemmaObject, JsonEnvelope, NameJson, PythonCall, XmlParameters)


def write_calls(syntax: Syntax | Channels, calls: Sequence[ToolCall]) -> str:
    if isinstance(syntax, Channels):
        return f"{syntax.end}{syntax.start}assistant".join(_message(syntax, call) for call in calls)
    written = [syntax.call_start + _call(syntax, call) + syntax.call_end for call in calls]
    blocks = written if syntax.separator is None else [syntax.separator.join(written)]
    layout = "[{}]" if syntax.array else "{}"
    end = syntax.end if syntax.start else ""
    return syntax.gap.join(syntax.start + syntax.padding + layout.format(b) + syntax.padding + end for b in blocks)


def _message(channels: Channels, call: ToolCall) -> str:
    body = write_calls(channels.body, [call]) if channels.body else call.arguments
    return channels.call_header.format(call.name) + channels.message + body


def _call(syntax: Syntax, call: ToolCall) -> str:
    arguments = json.loads(call.arguments)
    match syntax:
        case JsonEnvelope():
            return f'{{"name": {_json(call.name)}, "{syntax.arguments_key}": {call.arguments}}}'
        case NameJson():
            return call.name + syntax.arguments_start + call.arguments
        case XmlParameters():
            parameters = "".join(_parameter(syntax, key, value) for key, value in arguments.items())
            return syntax.name_label.format(call.name) + syntax.line_break + parameters
        case PythonCall():
            return f"{call.name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
        case GemmaObject():
            return f"call:{call.name}{_gemma_value(arguments, syntax.quote)}"
    raise TypeError(f"{type(syntax).__name__} is not among the writable syntaxes")


def _parameter(syntax: XmlParameters, key: str, value: Any) -> str:
    text = value if isinstance(value, str) else _json(value)
    if syntax.cdata and any(character in text for character in "<&\n"):
        text = f"<![CDATA[{text}]]>"
    head = syntax.key_start + syntax.key_label.format(key)
    if syntax.key_end:
        head += syntax.key_end + syntax.line_break + syntax.value_start
    return head + syntax.margin + text + syntax.margin + syntax.value_end + syntax.line_break


def _gemma_value(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_value(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_gemma_value(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
