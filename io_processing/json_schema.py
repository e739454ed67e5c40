"""What both the grammars and the reader of untyped parameters need to know of JSON Schema."""

from typing import Any
from urllib.parse import unquote

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

Path = tuple[str | int, ...]


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def follow(root: Any, reference: str) -> tuple[Path, object] | None:
    """The place that a pointer such as `#/$defs/name` leads to, and what is there."""
    target, path = root, list[str | int]()
    try:
        for step in unquote(reference).split("/")[1:]:
            path.append(int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~"))
            target = target[path[-1]]
    except (LookupError, TypeError, ValueError):
        return None
    return tuple(path), target
