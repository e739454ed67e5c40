"""Which architectures optimum-intel exports, and with which releases of transformers.

This reads its table from its source, since importing it takes many seconds and a gigabyte of memory.
"""

import ast
import importlib.metadata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

_TABLE = "optimum/exporters/openvino/model_configs.py"
_BASES = ("optimum/exporters/openvino/base.py", "optimum/exporters/openvino/config.py")


@dataclass(frozen=True)
class Bounds:
    """Releases of transformers. Both ends are included."""

    oldest: str | None = None
    newest: str | None = None


@dataclass
class _Source:
    classes: dict[str, ast.ClassDef] = field(default_factory=dict)
    constants: dict[str, ast.expr] = field(default_factory=dict)

    def attribute(self, owner: str, name: str) -> str | None:
        values = (_assignments(node.body).get(name) for node in self._lineage(owner))
        value = next(filter(None, values), None)
        if isinstance(value, ast.Attribute) and isinstance(value.value, ast.Name):
            return self.attribute(value.value.id, value.attr)
        return next(self.strings(value), None) if value else None

    def strings(self, expression: ast.expr) -> Iterator[str]:
        for node in ast.walk(expression):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, ast.Name) and node.id in self.constants:
                yield from self.strings(self.constants[node.id])

    def _lineage(self, name: str) -> Iterator[ast.ClassDef]:
        if node := self.classes.get(name):
            yield node
            for base in node.bases:
                yield from self._lineage(ast.unparse(base))


@cache
def exporters() -> Mapping[str, Mapping[str, Bounds]]:
    """By model type and then task. Empty if optimum-intel no longer keeps its table where it did."""
    source, table = _Source(), dict[str, dict[str, Bounds]]()
    try:
        package = importlib.metadata.distribution("optimum-intel")
        modules = [ast.parse(Path(str(package.locate_file(name))).read_bytes()) for name in (*_BASES, _TABLE)]
    except (OSError, importlib.metadata.PackageNotFoundError):
        return {}
    for module in modules:
        source.classes |= {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}
        source.constants |= _assignments(module.body)
    for name, node in source.classes.items():
        bounds = Bounds(*(source.attribute(name, f"{end}_TRANSFORMERS_VERSION") for end in ("MIN", "MAX")))
        for call in filter(None, map(_registration, node.decorator_list)):
            model_type, *tasks = (text for argument in call.args for text in source.strings(argument))
            table.setdefault(model_type, {}).update(dict.fromkeys(tasks, bounds))
    return table


def _registration(decorator: ast.expr) -> ast.Call | None:
    if not (isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "register_in_tasks_manager"):
        return None
    libraries = [ast.unparse(keyword.value) for keyword in decorator.keywords if keyword.arg == "library_name"]
    return decorator if libraries in ([], ["'transformers'"]) else None


def _assignments(body: list[ast.stmt]) -> dict[str, ast.expr]:
    return {ast.unparse(target): node.value for node in body if isinstance(node, ast.Assign) for target in node.targets}
