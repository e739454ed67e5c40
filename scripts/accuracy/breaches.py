"""Calls that break their tool's schema. The harness compares calls with its answer key alone.

This shares no code with the server's own check, so that it can find what that one lets through.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from scripts.accuracy.cases import Case

MISSING, UNDECLARED, INVALID, UNKNOWN_TOOL = "missing argument", "undeclared argument", "invalid value", "unknown tool"
OWN_DEFAULT = "invalid default"  # the schema's own default, which its type or enum does not allow
KINDS = MISSING, UNDECLARED, INVALID, OWN_DEFAULT, UNKNOWN_TOOL

_GAINS_TOOLS = "multi_turn_miss_func"  # a later turn adds one to those of the case

Faults = list[tuple[str, str]]  # the kind of each, and what is wrong


def calls(replies: Iterable[object]) -> list[tuple[str, str]]:
    """The harness keeps a call as `{name: arguments}`, and prose as a string."""
    return [call for reply in replies if isinstance(reply, dict) for call in reply.items()]


def faults(case: Case, name: str, arguments: str) -> Faults:
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in case.tools}
    if name not in schemas:
        return [] if case.category == _GAINS_TOOLS else [(UNKNOWN_TOOL, "there is no such tool")]
    try:
        value = json.loads(arguments)
    except ValueError:
        return [(INVALID, "its arguments are not JSON")]
    schema = _satisfiable(schemas[name])
    errors = Draft202012Validator(schema).iter_errors(value)
    return [*((_kind(it), f"{it.json_path}: {it.message}") for it in errors), *_undeclared(schema, value)]


def _undeclared(schema: Mapping[str, Any], arguments: object) -> Iterator[tuple[str, str]]:
    if isinstance(arguments, dict) and "properties" in schema and "additionalProperties" not in schema:
        yield from ((UNDECLARED, f"$: {key!r} is not declared") for key in arguments if key not in schema["properties"])


def _kind(error: ValidationError) -> str:
    if isinstance(error.schema, dict) and error.schema.get("default", ...) == error.instance:
        return OWN_DEFAULT
    return {"required": MISSING, "additionalProperties": UNDECLARED}.get(str(error.validator), INVALID)


def _satisfiable(schema: Any) -> Any:
    """Without the constraints that no value can meet, as far as BFCL has them."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if "items" in schema:
        schema["items"] = _satisfiable(schema["items"])
    if properties := schema.get("properties"):
        required = schema.get("required", [])
        schema["properties"] = {name: {} for name in required} | {k: _satisfiable(v) for k, v in properties.items()}
        schema["required"] = [name for name in required if name in properties]
    if "enum" in schema and "type" in schema:
        of_type = Draft202012Validator({"type": schema["type"]})
        if not any(map(of_type.is_valid, schema["enum"])):  # either may be what was meant
            listed = schema.pop("enum")
            if schema["type"] != "array":
                schema["anyOf"] = [{"type": schema.pop("type")}, {"enum": listed}]
    return schema
