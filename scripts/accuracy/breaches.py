"""Calls that break their tool's schema. The harness compares calls with its answer key alone."""

import json
from collections.abc import Iterable, Iterator

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from scripts.accuracy.cases import Case

_GAINS_TOOLS = "multi_turn_miss_func"  # a later turn adds one to those of the case


def breaches(case: Case, replies: Iterable[object]) -> Iterator[str]:
    """The harness keeps a call as `{name: arguments}`, and prose as a string."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in case.tools}
    for name, arguments in (call for reply in replies if isinstance(reply, dict) for call in reply.items()):
        if name in schemas:
            if fault := _fault(schemas[name], arguments):
                yield f"{name}: {fault}"
        elif case.category != _GAINS_TOOLS:
            yield f"{name}: there is no such tool"


def _fault(schema: dict[str, object], arguments: str) -> str | None:
    try:
        error = best_match(Draft202012Validator(schema).iter_errors(json.loads(arguments)))
    except ValueError:
        return "its arguments are not JSON"
    return f"{error.json_path}: {error.message}" if error else None
