"""Whether a finished call or answer fits its schema, and if not, what to tell the model.

A false breach can spoil a right call. So a tool's schema is read as its author meant it, in the way of the grammars,
and whatever is malformed, contradictory or too costly is passed over. An answer is promised to fit, so its check is
exact. `jsonschema` is shown one level of the schema at a time: left to descend, it would fetch references, backtrack
in patterns, stop at one odd keyword and never give up.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress

from io_processing.conversation import Tool, ToolCall
from io_processing.validation.check import MOST_BREACHES, Check
from io_processing.validation.wording import Breach, unknown_tool

__all__ = ["Breach", "breaches", "json_breaches"]

_MOST_CHARACTERS = 500_000
_MOST_DIGITS = 300


def breaches(call: ToolCall, tools: Sequence[Tool]) -> list[Breach]:
    """The first few, and none if the call fits. It takes about a tenth of a second at worst, and never raises."""
    for tool in tools:
        if tool.name == call.name:
            return json_breaches(call.arguments, tool.parameters, are_arguments=True)
    return [unknown_tool(call.name, (tool.name for tool in tools))]


def json_breaches(text: str, schema: object, *, are_arguments: bool = False, exact: bool = False) -> list[Breach]:
    """Of any JSON text. Only arguments are held to the listed properties without `additionalProperties: false`.

    With `exact`, the schema is read by the letter, and a value that cannot be judged in two seconds is a breach too.
    """
    whole = "The arguments" if are_arguments else "The value"
    undecided = [Breach("invalid", f"{whole} could not be checked against the schema.")] if exact else []
    if len(text) > _MOST_CHARACTERS:
        return undecided
    found: dict[Breach, None] = {}
    with suppress(Exception):  # such as running out of time or of stack; what was found until then stands
        try:
            value = json.loads(text, parse_int=_integer, parse_float=_number)
        except ValueError:
            return [Breach("invalid", f"{whole} must be valid JSON.")]
        check = Check(schema, exact=exact)
        for fault in check.arguments(value) if are_arguments else check.document(value):
            found[fault.breach(whole)] = None
            if len(found) == MOST_BREACHES:
                break
        return list(found)
    return list(found) or undecided


def _number(digits: str) -> float:
    """To a schema, 1.0 is 1, at any depth."""
    number = float(digits)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _integer(digits: str) -> float:
    """Python refuses to read thousands of digits. Like 1e999, such a number is not judged."""
    return int(digits) if len(digits) <= _MOST_DIGITS else math.inf
