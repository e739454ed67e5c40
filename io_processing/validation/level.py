"""What a schema asks of one value, leaving aside its members, and without the demands that no value can meet."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

from jsonschema import Draft202012Validator

from io_processing.grammar import scalars
from io_processing.grammar.constraints import OURS, ClientSchema, Constraints, Part
from io_processing.json_schema import Path
from io_processing.validation.wording import LIMITS

MOST_SECONDS = 0.1  # of this thread's processor time, so that a busy machine gives the same verdict
MOST_EXACT_SECONDS = 2.0
_LONGEST_PATH = 100
_MOST_PARTS = 200
_MOST_CHOICES = 3000

_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
# The keywords for which a grammar has no use, each with the types of its value.
_FURTHER: Mapping[str, tuple[type, ...]] = {
    **dict.fromkeys(("not", "if", "then", "else", "contains"), (Mapping, bool)),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), (Mapping,)),
    **dict.fromkeys(("minContains", "maxContains"), (int, float)),
    "nullable": (bool,),
    "default": (object,),
}


class Undecided(Exception):
    """The check cannot go on."""


class Clock:
    def __init__(self, *, exact: bool) -> None:
        self._deadline = time.thread_time() + (MOST_EXACT_SECONDS if exact else MOST_SECONDS)

    def watch(self) -> None:
        if time.thread_time() > self._deadline:
            raise Undecided


@dataclass
class Reader(ClientSchema):
    clock: Clock = field(kw_only=True)

    @classmethod
    def of(cls, root: object, clock: Clock) -> "Reader":
        return cls(root, "", "", strict=False, clock=clock)

    def _keywords(self, path: Path) -> Iterator[tuple[str, object]]:
        self.clock.watch()
        if len(path) > _LONGEST_PATH:
            self.give_up((*path, "$ref"), "it is nested too deeply")
            return
        yield from super()._keywords(path)
        schema: Any = self.root
        for step in path:
            schema = schema[step]
        for keyword, types in _FURTHER.items() if isinstance(schema, Mapping) else ():
            if keyword in schema and isinstance(schema[keyword], types):
                self.loosened.pop((*path, keyword), None)
                yield keyword, schema[keyword]


@dataclass(frozen=True)
class Source:
    """Where the schemas are that one value must satisfy."""

    paths: tuple[Path, ...]
    branch_of: "Level | None" = None
    item_of: "Level | None" = None


class Level:
    """If `exact`, nothing is taken for a slip, and a demand stays even if no value can meet it."""

    def __init__(self, reader: Reader, source: Source, *, exact: bool) -> None:
        self._outer = source.branch_of
        read = reader.at(source.paths)
        if len(read.parts) > _MOST_PARTS:
            reader.give_up(("allOf",), "it has too many parts")
            read = Constraints()
        if source.item_of and source.item_of.item_choices:
            read += Constraints([Part(OURS, {"enum": source.item_of.item_choices})])
        self.unread = {path[-1] if path else "" for path in reader.loosened}  # keywords
        self.is_forbidden = [] in read.all("type")  # the schema is `false`
        self.is_nullable = any(read.all("nullable"))
        self.constraints = met = read if exact else _satisfiable(read)
        self.types = [name for name in met.types if name != "integer" or "number" not in met.types]

        self._listed = [*(value for values in met.all("enum") for value in values), *met.all("const")]
        is_short = len(self._listed) * len(met.parts) <= _MOST_CHOICES
        self._lists = [*met.all("enum"), *([value] for value in met.all("const"))] if exact else []
        self.choices = (scalars.choices(met.without("pattern")) if is_short else None) or []
        is_array = not exact and set(self.types) - {"null"} == {"array"}
        self.item_choices: list[object] = self._listed if is_array and not self.choices else []  # a common slip

        self._names = set(met.properties)
        is_open = any(it is not False for it in met.all("additionalProperties")) or met.having("patternProperties")
        # As for the grammars, a name that is required but not among the properties is a slip.
        self.required = [name for name in met.required if exact or not self._names or is_open or self.declares(name)]

        self.is_exact = (  # what passes here passes by the letter too
            not (self.unread or self.is_nullable or met.having("oneOf", "unevaluatedProperties", "unevaluatedItems"))
            and (met.identity, self.required) == (read.identity, met.required)
            and len(self.choices) == len(self._listed)
        )

    @cached_property
    def validators(self) -> list[Draft202012Validator]:
        """Of the type or the choices, and then of the limits."""
        first = {"enum": self.choices} if self.choices else {"type": self.types}
        lists = [{"enum": values} for values in self._lists]
        return [Draft202012Validator(it) for it in (first, *lists, *map(_limits, self.constraints.parts)) if it]

    def declares(self, name: str) -> bool:
        return name in self._names or bool(self._outer and self._outer.declares(name))

    def lists(self, value: Any) -> bool:
        """Even if the type rules it out: where the two disagree, either may be what was meant."""
        is_one_list = len(self.constraints.all("enum") + self.constraints.all("const")) == 1
        return is_one_list and not self.item_choices and _is_among(value, self._listed)

    def defaults_to(self, value: Any) -> bool:
        return _is_among(value, self.constraints.all("default"))


def _is_among(value: Any, values: list[Any]) -> bool:
    return value in values and Draft202012Validator({"enum": values}).is_valid(value)  # to Python, True is 1


def _satisfiable(constraints: Constraints) -> Constraints:
    if not constraints.types:
        constraints = constraints.without("type")
    for what in ("Length", "Items", "Properties"):
        least, most = constraints.counts(what)
        if most is not None and most < max(least, len(constraints.required) if what == "Properties" else 0):
            constraints = constraints.without(f"min{what}", f"max{what}")
    low, high = scalars.bounds(constraints, whole="number" not in constraints.types)
    if low is not None and high is not None:
        steps = [Fraction(repr(step)) for step in constraints.all("multipleOf")]
        if low > high or any(Fraction(repr(high)) // step * step < Fraction(repr(low)) for step in steps):
            constraints = constraints.without(*_BOUNDS[0], *_BOUNDS[1], "multipleOf")
    return constraints


def _limits(part: Part) -> dict[str, object]:
    limits = {keyword: limit for keyword, limit in part.keywords.items() if keyword in LIMITS}
    for inclusive, exclusive in _BOUNDS:  # draft 4 marks the other keyword as exclusive
        if isinstance(limits.get(exclusive), bool) and limits.pop(exclusive) and inclusive in limits:
            limits[exclusive] = limits.pop(inclusive)
    return limits
