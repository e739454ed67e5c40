"""A format as the Python source of a plug-in."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

_INDENT = "    "


def plugin_source(formats: Mapping[str, Any]) -> str:
    """A module that binds each format to its name."""
    imports: dict[str, set[str]] = {}
    for kind in (type(part) for format in formats.values() for part in (format, format.syntax)):
        public_module = ".".join(kind.__module__.split(".")[:2])
        imports.setdefault(public_module, set()).add(kind.__name__)
    lines = [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(imports.items())]
    return "\n".join([*lines, "", *(f"{name} = {_expression(format)}" for name, format in formats.items())])


def _expression(value: Any) -> str:
    if isinstance(value, str):
        return repr(value) if '"' in value else json.dumps(value, ensure_ascii=False)
    if isinstance(value, tuple):
        return f"({', '.join(map(_expression, value))}{',' * (len(value) == 1)})"
    if not is_dataclass(value):
        return repr(value)
    arguments = "".join(f"\n{argument}," for argument in _arguments(value)).replace("\n", "\n" + _INDENT)
    return f"{type(value).__name__}({arguments}\n)"


def _arguments(value: Any) -> Iterator[str]:
    for field in sorted(fields(value), key=lambda field: bool(field.kw_only)):
        if (given := getattr(value, field.name)) != field.default:
            yield f"{field.name}={_expression(given)}"
