"""Reads a JSON schema that came from a client, so that any part of it may be malformed, circular or beyond us."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from io_processing.json_schema import TYPES, Path, follow

MAX_CHARACTERS = 200_000
MAX_NESTING = 32

OURS: Path = (-1,)  # begins the path of constraints that are in no schema


@dataclass(frozen=True)
class Fault:
    """`param` is the request's field, `subject` names the schema in it, and `path` leads to the keyword."""

    param: str
    subject: str
    path: Path
    reason: str

    def __str__(self) -> str:
        pointer = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in self.path)
        return f"{self.subject} at #{pointer}: {self.reason}"


class Unenforceable(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_schema(value: object) -> bool:
    return isinstance(value, Mapping | bool)


def _is_list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _is_type(value: Any) -> bool:
    return value in TYPES or (isinstance(value, list) and bool(value) and all(name in TYPES for name in value))


_Shape = tuple[str, Callable[[Any], bool]]
_COUNT: _Shape = "a whole number, not below 0", lambda value: _is_number(value) and value >= 0 and value % 1 == 0
_NUMBER: _Shape = "a number", _is_number
_BOUND: _Shape = "a number", lambda value: _is_number(value) or isinstance(value, bool)
_STRING: _Shape = "a string", lambda value: isinstance(value, str)
_SCHEMA: _Shape = "a schema", _is_schema
_FILLED: _Shape = "a list that is not empty", lambda value: isinstance(value, list) and bool(value)
_OBJECT: _Shape = "an object", lambda value: isinstance(value, Mapping)
_BOOLEAN: _Shape = "true or false", lambda value: isinstance(value, bool)

_SHAPES: Mapping[str, Mapping[str, _Shape]] = {
    "any": {
        "type": (f"one of {', '.join(TYPES)}, or a list of them", _is_type),
        "const": ("", lambda value: True),
        "$ref": _STRING,
        **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf"), _FILLED),
    },
    "object": {
        "required": ("a list of names", _is_list_of(str)),
        **dict.fromkeys(("properties", "patternProperties"), _OBJECT),
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties", "propertyNames"), _SCHEMA),
        **dict.fromkeys(("minProperties", "maxProperties"), _COUNT),
    },
    "array": {
        "items": ("a schema", lambda value: _is_schema(value) or isinstance(value, list)),
        "prefixItems": ("a list", _is_list_of(object)),
        "uniqueItems": _BOOLEAN,
        **dict.fromkeys(("additionalItems", "unevaluatedItems"), _SCHEMA),
        **dict.fromkeys(("minItems", "maxItems"), _COUNT),
    },
    "string": {"pattern": _STRING, "format": _STRING, "minLength": _COUNT, "maxLength": _COUNT},
    "number": {
        "multipleOf": ("a number above 0", lambda value: _is_number(value) and value > 0),
        **dict.fromkeys(("minimum", "maximum"), _NUMBER),
        **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _BOUND),
    },
}
_KEYWORDS = {keyword: shape for shapes in _SHAPES.values() for keyword, shape in shapes.items()}
_BEYOND_A_GRAMMAR = {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
_BEYOND_A_CHECK = {"$dynamicRef", "$recursiveRef"}


@dataclass(frozen=True)
class Part:
    """One schema object, reduced to its well-formed constraints."""

    path: Path
    keywords: Mapping[str, Any]

    def without(self, *keywords: str) -> "Part":
        return Part(self.path, {key: value for key, value in self.keywords.items() if key not in keywords})


@dataclass(frozen=True)
class Constraints:
    """All that one value must satisfy: a schema, and the ones that it refers to or is combined with."""

    parts: Sequence[Part] = ()

    def __add__(self, other: "Constraints") -> "Constraints":
        known = {part.path for part in self.parts}
        return Constraints([*self.parts, *(part for part in other.parts if part.path not in known)])

    @property
    def is_combined(self) -> bool:
        return sum(part.path[:1] != OURS for part in self.parts if part.keywords) > 1

    @property
    def identity(self) -> frozenset[tuple[Path, tuple[str, ...]]]:
        return frozenset((part.path, tuple(part.keywords)) for part in self.parts)

    def having(self, *keywords: str) -> list[Part]:
        return [part for part in self.parts if any(keyword in part.keywords for keyword in keywords)]

    def all(self, keyword: str) -> list[Any]:
        return [part.keywords[keyword] for part in self.having(keyword)]

    def place_of(self, *keywords: str) -> Path:
        """Of the first of the keywords that is there."""
        return next((*part.path, keyword) for keyword in keywords for part in self.having(keyword))

    def without(self, *keywords: str, of: Part | None = None) -> "Constraints":
        return Constraints([part.without(*keywords) if of in (None, part) else part for part in self.parts])

    def counts(self, what: str) -> tuple[int, int | None]:
        """The bounds of `minLength` and `maxLength`, and their like."""
        return max(map(int, self.all(f"min{what}")), default=0), min(map(int, self.all(f"max{what}")), default=None)

    def constrains(self, kind: str) -> bool:
        return bool(self.having(*_SHAPES.get(kind, ())))

    @property
    def types(self) -> list[str]:
        """The types that are allowed. A `number` may be an `integer`, so both are listed."""
        allowed = set(TYPES)
        for declared in self.all("type"):
            names = {declared} if isinstance(declared, str) else set(declared)
            allowed &= names | ({"integer"} if "number" in names else set())
        return [name for name in TYPES if name in allowed]

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.all("required") for name in names))

    @property
    def properties(self) -> list[str]:
        return list(dict.fromkeys(name for properties in self.all("properties") for name in properties))


@dataclass
class ClientSchema:
    """What cannot be enforced raises Unenforceable. If the schema is not `strict`, it is left out and noted instead.

    If the result `is_checked` against the schema, what only a grammar cannot do is left out and noted too.
    """

    root: object
    param: str
    subject: str
    strict: bool = True
    is_checked: bool = False
    loosened: dict[Path, Fault] = field(default_factory=dict)

    def fault(self, path: Path, reason: str) -> Fault:
        return Fault(self.param, self.subject, path, reason)

    def give_up(self, path: Path, reason: str) -> None:
        if self.strict:
            raise Unenforceable(self.fault(path, reason))
        self.loosened.setdefault(path, self.fault(path, reason))

    def defer(self, path: Path, reason: str) -> None:
        """For a sound constraint that a grammar cannot express, but a check of the result can judge."""
        if not self.is_checked:
            self.give_up(path, reason)
        self.loosened.setdefault(path, self.fault(path, reason))

    def read(self) -> Constraints:
        if (size := len(json.dumps(self.root, ensure_ascii=False, separators=(",", ":")))) > MAX_CHARACTERS:
            self.give_up((), f"the schema has {size} characters, and the limit is {MAX_CHARACTERS}")
            return Constraints()
        return self.at([()])

    def at(self, paths: Iterable[Path]) -> Constraints:
        """The schemas at all of the paths, together."""
        parts, pending, seen = [], list(paths), set()
        for path in pending:
            if path not in seen:
                seen.add(path)
                part = Part(path, dict(self._keywords(path)))
                pending += [(*path, "allOf", index) for index in range(len(part.keywords.get("allOf", ())))]
                pending += self._referred(part)
                parts.append(part.without("allOf", "$ref"))
        return Constraints([part for part in parts if part.keywords])

    def _keywords(self, path: Path) -> Iterator[tuple[str, object]]:
        schema: Any = self.root
        for step in path:
            schema = schema[step]
        if not _is_schema(schema):
            self.give_up(path, "a schema must be an object, true or false")
        elif schema is False or (schema is not True and schema.get("not") in ({}, True)):
            yield "type", []
        elif schema is not True:
            for keyword, value in schema.items():
                if keyword in _BEYOND_A_GRAMMAR:
                    self.defer((*path, keyword), "this keyword is not supported")
                elif keyword in _BEYOND_A_CHECK:
                    self.give_up((*path, keyword), "this keyword is not supported")
                elif keyword not in _KEYWORDS or (value is None and keyword != "const"):
                    continue  # an annotation, or an option that the client's library left empty
                elif not _KEYWORDS[keyword][1](value):
                    self.give_up((*path, keyword), f"it must be {_KEYWORDS[keyword][0]}")
                elif keyword == "type" and schema.get("nullable") is True and not self.strict:  # OpenAPI's way
                    yield keyword, [*([value] if isinstance(value, str) else value), "null"]
                else:
                    yield keyword, value

    def _referred(self, part: Part) -> list[Path]:
        if (reference := part.keywords.get("$ref")) is None:
            return []
        if reference != "#" and not reference.startswith("#/"):
            self.give_up((*part.path, "$ref"), "only a pointer into the same schema, such as #/$defs/name, is followed")
            return []
        if found := follow(self.root, reference):
            return [found[0]]
        self.give_up((*part.path, "$ref"), f"there is nothing at {reference}")
        return []


@dataclass
class Budget:
    """Keeps count of what a grammar will cost the engine to compile, in walks of the vocabulary."""

    allowance: int  # for any one constraint of a schema that is not strict
    spent: int = 0
    highest: int = 0
    costliest: Fault | None = None  # of the constraints that must not be loosened

    def affords(self, schema: ClientSchema, path: Path, cost: int) -> bool:
        # A checked schema has all that it asks for at the first try. A format always stays, as no check judges it.
        may_wait = schema.is_checked and not self.allowance and path[-1] != "format"
        if cost > self.allowance and (may_wait or not schema.strict):
            schema.defer(path, "it is too costly to enforce")
            return False
        self.spent += cost
        if schema.strict and cost > self.highest:
            self.highest, self.costliest = cost, schema.fault(path, "it is too costly to enforce")
        return True
