"""Whether a finished call fits its tool's schema, and if not, what to tell the model.

A false breach can spoil a right call, so a schema is read as its author meant it, in the way of the grammars, and
whatever is malformed, contradictory or too costly is passed over. `jsonschema` judges each value, but is shown one
level of the schema at a time: left to descend, it would fetch references, backtrack in patterns and never give up.
"""

import json
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any, Literal

import re2
from jsonschema import Draft202012Validator

from io_processing.conversation import Tool, ToolCall
from io_processing.grammar import scalars
from io_processing.grammar.compiler import _item_path
from io_processing.grammar.constraints import OURS, ClientSchema, Constraints, Part
from io_processing.json_schema import Path

Kind = Literal["unknown_tool", "missing", "undeclared", "invalid"]

MOST_BREACHES = 5
MOST_SECONDS = 0.1  # of this thread's processor time
_LONGEST_NAME, _LONGEST_LIST = 80, 300
_LONGEST_PATTERN = 2000
_MOST_PATTERN_STEPS = 5_000_000  # RE2's worst case is the size of its program times that of the text

_UNIONS = "anyOf", "oneOf"
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"
_DEMANDS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be above {}",
    "exclusiveMaximum": "must be below {}",
    "minLength": "must have a length of at least {}",
    "maxLength": "must have a length of at most {}",
    "minItems": "must have at least {} item(s)",
    "maxItems": "must have at most {} item(s)",
    "minProperties": "must have at least {} key(s)",
    "maxProperties": "must have at most {} key(s)",
}
_ARTICLES = {"null": "", "object": "an ", "array": "an ", "integer": "an "}


@dataclass(frozen=True)
class Breach:
    kind: Kind
    message: str  # one sentence, for the model


def breaches(call: ToolCall, tools: Sequence[Tool]) -> list[Breach]:
    """At most MOST_BREACHES, and none if the call fits."""
    for tool in tools:
        if tool.name == call.name:
            return json_breaches(call.arguments, tool.parameters, are_arguments=True)
    known = f"; the tools are {_listing(_quoted(tool.name) for tool in tools)}" if tools else ""
    return [Breach("unknown_tool", f"There is no tool named {_quoted(call.name)}{known}.")]


def json_breaches(text: str, schema: object, *, are_arguments: bool = False) -> list[Breach]:
    """Of any JSON text. Only arguments are held to the listed properties without `additionalProperties: false`."""
    whole = "The arguments" if are_arguments else "The value"
    found: dict[Breach, None] = {}
    with suppress(_OutOfTime, RecursionError):  # what was found until then stands
        try:
            value = json.loads(text, parse_int=_integer)
        except ValueError:
            return [Breach("invalid", f"{whole} must be valid JSON.")]
        check = _Check(schema)
        for fault in check.arguments(value) if are_arguments else check.document(value):
            found[Breach(fault.kind, f"{_name(fault.where) or whole} {fault.demand}.")] = None
            if len(found) == MOST_BREACHES:
                break
    return list(found)


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class _Fault:
    kind: Kind
    where: Path  # in the value
    demand: str
    allowed: tuple[str, ...] = ()  # in words, if the value is of another type or not among those listed


@dataclass(frozen=True)
class _Source:
    """The schemas that one value must satisfy."""

    paths: tuple[Path, ...]
    beside: frozenset[str] = frozenset()  # the properties of the schema of which this one is a branch
    enum_at: "_Source | None" = None  # an array, whose enum is meant for its items


class _Level:
    """What a schema asks of one value, leaving aside its members, and without the demands that none can meet."""

    def __init__(self, root: object, source: _Source, inherited: Sequence[object]) -> None:
        schema = ClientSchema(root, "", "", strict=False)
        read = schema.at(source.paths) + Constraints([Part(OURS, {"enum": inherited})] if inherited else [])
        self.unread = list(schema.loosened)
        self.is_forbidden = [] in read.all("type")
        written = [it for path in source.paths if isinstance(it := _at(root, path), Mapping)]
        self.is_nullable = any(it.get("nullable") is True for it in written)
        self.defaults_to_null = any(it.get("default", ...) is None for it in written)
        self.names = source.beside.union(read.properties)
        self.listed = [*(value for values in read.all("enum") for value in values), *read.all("const")]
        is_array = set(read.types) - {"null"} == {"array"}
        self.item_choices = self.listed if is_array and not any(type(it) is list for it in self.listed) else []

        self.constraints = met = _without_contradictions(read)
        self.choices = scalars.choices(met.without("pattern")) or None
        is_open = any(it is not False for it in met.all("additionalProperties")) or met.having("patternProperties")
        # As for the grammars, a name that is required but not among the properties is a slip.
        self.required = [name for name in met.required if name in self.names or is_open or not self.names]
        self.is_exact = not (self.unread or met.having("oneOf", "unevaluatedProperties", "unevaluatedItems"))
        self.is_exact &= met.identity == read.identity and self.required == met.required
        self.is_exact &= len(self.choices or ()) == len(self.listed)

        self.types = [name for name in met.types if name != "integer" or "number" not in met.types]
        first = {"enum": self.choices} if self.choices else {"type": self.types}
        self.validators = [Draft202012Validator(it) for it in (first, *map(_limits, met.parts)) if it]
        self.is_listed = Draft202012Validator({"enum": self.listed}).is_valid


class _Check:
    def __init__(self, root: object) -> None:
        self._deadline = time.thread_time() + MOST_SECONDS
        self._root = root if ClientSchema(root, "", "", strict=False).read().parts else True
        self._levels: dict[_Source, _Level] = {}
        self._doubts = 0  # how often a value was let through unjudged

    def document(self, value: object) -> Iterator[_Fault]:
        if not self._level(_Source(((),))).is_forbidden:
            yield from self._faults(value, _Source(((),)), ())

    def arguments(self, value: object) -> Iterator[_Fault]:
        if not isinstance(value, dict):
            yield _must_be((), ["an object"])
        elif "object" in (level := self._level(_Source(((),)))).types:
            refused = set()
            for fault in self.document(value):
                refused.add(fault.where)
                yield fault
            if not level.is_forbidden:
                yield from (fault for fault in self._undeclared(value) if fault.where not in refused)

    def _undeclared(self, arguments: Mapping[str, object]) -> Iterator[_Fault]:
        """An argument is declared if any branch of the schema mentions it."""
        pending, seen = [_Source(((),))], set[Path]()
        names, patterns, lists_properties = dict[str, None](), list[str](), False
        for source in pending:
            level = self._level(source)
            own = level.constraints
            others = own.all("additionalProperties") + own.all("unevaluatedProperties")
            branches = [path for paths in _unions(own) for path in paths]
            if any(it is not False for it in others) or any(path[-1:] != ("not",) for path in level.unread):
                return
            if "object" not in level.types or level.is_forbidden:
                continue
            lists_properties |= bool(own.having("properties"))
            if not (branches or own.having("properties") or source.beside or own.required):
                return  # it takes any object
            names |= dict.fromkeys([*own.properties, *own.required])
            patterns += [pattern for group in own.all("patternProperties") for pattern in group]
            pending += [_Source((path,), level.names) for path in branches if path not in seen]
            seen.update(branches)
        for key in arguments if lists_properties else ():
            if key not in names and all(self._matches(pattern, key) is False for pattern in patterns):
                yield _unknown_key((key,), names)

    def _level(self, source: _Source) -> _Level:
        self._watch_clock()
        if source not in self._levels:
            inherited = self._level(source.enum_at).item_choices if source.enum_at else ()
            self._levels[source] = _Level(self._root, source, inherited)
        return self._levels[source]

    def _watch_clock(self) -> None:
        if time.thread_time() > self._deadline:
            raise _OutOfTime

    def _faults(self, value: Any, source: _Source, where: Path) -> Iterator[_Fault]:
        level = self._level(source)
        self._doubts += not level.is_exact
        if level.is_forbidden:
            yield _Fault("invalid", where, "must be left out")
            return
        if (value is None and level.is_nullable) or (isinstance(value, float) and not math.isfinite(value)):
            self._doubts += 1
            return
        for validator in level.validators:
            self._watch_clock()
            for error in validator.iter_errors(value):
                if error.validator not in ("type", "enum"):
                    yield _Fault(
                        "invalid", where, _DEMANDS[str(error.validator)].format(_quoted(error.validator_value))
                    )
                elif level.item_choices or not level.is_listed(value):  # else the type and the enum disagree
                    types = (_ARTICLES.get(name, "a ") + name for name in level.types)
                    yield _must_be(where, map(_quoted, level.choices) if level.choices else types)
                return
        if isinstance(value, dict):
            yield from self._object(value, level, where)
        elif isinstance(value, list):
            yield from self._array(value, source, where)
        elif not level.choices:
            yield from self._scalar(value, level.constraints, where)
        for paths in _unions(level.constraints):
            yield from self._union(value, [_Source((path,), level.names) for path in paths], where)

    def _scalar(self, value: Any, constraints: Constraints, where: Path) -> Iterator[_Fault]:
        for pattern in constraints.all("pattern") if isinstance(value, str) else ():
            if self._matches(pattern, value) is False:
                yield _Fault("invalid", where, f"must match the pattern {_cut(pattern, _LONGEST_LIST)}")
        for step in constraints.all("multipleOf") if type(value) in (int, float) else ():
            if Fraction(repr(value)) % Fraction(repr(step)):  # in floats, 0.07 is no multiple of 0.01
                yield _Fault("invalid", where, f"must be a multiple of {_quoted(step)}")

    def _object(self, value: Mapping[str, object], level: _Level, where: Path) -> Iterator[_Fault]:
        constraints = level.constraints
        for name in level.required:
            if name not in value and not self._level(self._member(constraints, name)).is_forbidden:
                yield _Fault("missing", (*where, name), "is required but missing")
        required = set(constraints.required)
        for key, member in value.items():
            source = self._member(constraints, key)
            inner = self._level(source)
            if inner.is_forbidden if key in required else member is None and inner.defaults_to_null:
                self._doubts += 1
            elif inner.is_forbidden and key not in level.names:
                yield _unknown_key((*where, key), constraints.properties)
            else:
                yield from self._faults(member, source, (*where, key))

    def _member(self, constraints: Constraints, key: str) -> _Source:
        """A part that is closed to a key which another part lists is taken for a slip."""
        listed, others = list[Path](), list[Path]()
        for part in constraints.parts:
            matches = {it: self._matches(it, key) for it in part.keywords.get("patternProperties", ())}
            listed += [(*part.path, "patternProperties", pattern) for pattern in matches if matches[pattern]]
            if key in part.keywords.get("properties", ()):
                listed.append((*part.path, "properties", key))
            elif "additionalProperties" in part.keywords and None not in matches.values():
                others.append((*part.path, "additionalProperties"))
        self._doubts += bool(listed and others)
        return _Source(tuple(listed or others))

    def _array(self, value: Sequence[object], source: _Source, where: Path) -> Iterator[_Fault]:
        level = self._level(source)
        is_unique = any(level.constraints.all("uniqueItems"))
        if is_unique and len(set(map(scalars._canonical, value))) < len(value):  # jsonschema's way is quadratic
            yield _Fault("invalid", where, "must not repeat an item")
        for index, item in enumerate(value):
            paths = tuple(path for part in level.constraints.parts if (path := _item_path(part, index)))
            yield from self._faults(
                item, _Source(paths, enum_at=source if level.item_choices else None), (*where, index)
            )

    def _union(self, value: object, branches: Sequence[_Source], where: Path) -> Iterator[_Fault]:
        """`oneOf` is read as `anyOf`, which is what most authors mean. The faults are those of the nearest branch."""
        tries = []
        for branch in branches:
            if not self._level(branch).is_forbidden:
                tries.append(list(islice(self._faults(value, branch, where), MOST_BREACHES)))
                if not tries[-1]:
                    return
        if of_its_type := [faults for faults in tries if not (faults[0].allowed and faults[0].where == where)]:
            yield from min(of_its_type, key=lambda faults: (any(it.allowed for it in faults), len(faults)))
        elif tries:
            yield _must_be(where, (words for faults in tries for words in faults[0].allowed))

    def _matches(self, pattern: str, text: str) -> bool | None:
        self._watch_clock()
        matches = _search(pattern, text)
        self._doubts += matches is None
        return matches


def _search(pattern: str, text: str) -> bool | None:
    """In linear time. None if that cannot tell, as with a lookaround."""
    if len(pattern) > _LONGEST_PATTERN or (not text.isascii() and re.search(r"\\[wdsb]", pattern, re.IGNORECASE)):
        return None  # beyond ASCII, Python and JavaScript disagree on \w and its like
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, 1 << 20
    try:
        program = re2.compile(re.sub(r"(?<!\\)\\u([0-9a-fA-F]{4})", r"\\x{\1}", pattern), options)
        return bool(program.search(text)) if program.programsize * len(text) <= _MOST_PATTERN_STEPS else None
    except (re2.error, UnicodeError):
        return None


def _without_contradictions(constraints: Constraints) -> Constraints:
    if not constraints.types:
        constraints = constraints.without("type")
    for what in ("Length", "Items", "Properties"):
        least, most = constraints.counts(what)
        if most is not None and most < max(least, len(constraints.required) if what == "Properties" else 0):
            constraints = constraints.without(f"min{what}", f"max{what}")
    is_whole = "number" not in constraints.types
    low, high = scalars._bounds(constraints, whole=is_whole)
    if low is not None and high is not None:
        steps = [Fraction(repr(step)) for step in constraints.all("multipleOf")]
        if low > high:
            constraints = constraints.without(*_BOUNDS)
        elif any(Fraction(repr(high)) // step * step < Fraction(repr(low)) for step in steps):
            constraints = constraints.without(*_BOUNDS, "multipleOf")
    return constraints


def _limits(part: Part) -> dict[str, object]:
    limits = {keyword: limit for keyword, limit in part.keywords.items() if keyword in _DEMANDS}
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        # Draft 4 marks the other keyword as exclusive.
        if isinstance(limits.get(exclusive), bool) and limits.pop(exclusive) and inclusive in limits:
            limits[exclusive] = limits.pop(inclusive)
    return limits


def _unions(constraints: Constraints) -> Iterator[list[Path]]:
    for keyword in _UNIONS:
        for part in constraints.having(keyword):
            yield [(*part.path, keyword, index) for index in range(len(part.keywords[keyword]))]


def _at(schema: Any, path: Path) -> Any:
    for step in path:
        schema = schema[step]
    return schema


def _integer(digits: str) -> float:
    """Python refuses to read thousands of digits. Like 1e999, such a number is not judged."""
    return int(digits) if len(digits) < 300 else math.inf


def _must_be(where: Path, allowed: Iterable[str]) -> _Fault:
    words = tuple(dict.fromkeys(allowed))
    return _Fault("invalid", where, f"must be {_listing(words, 'or')}", words)


def _unknown_key(where: Path, names: Iterable[str]) -> _Fault:
    known = _listing(map(_quoted, names), "or")
    return _Fault("undeclared", where, f"is unknown; use only {known}" if known else "is unknown; leave it out")


def _name(where: Path) -> str:
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in where)
    return _quoted(name.removeprefix(".")) if where else ""


def _quoted(value: object) -> str:
    return _cut(json.dumps(value, ensure_ascii=False), _LONGEST_NAME)


def _cut(text: str, most: int) -> str:
    """Half of a surrogate pair, which JSON can hold, could not be tokenized."""
    return (text if len(text) <= most else text[:most] + "...").encode(errors="backslashreplace").decode()


def _listing(words: Iterable[str], last: str = "and") -> str:
    shown = list[str]()
    for word in words:
        if sum(map(len, shown)) + 2 * len(shown) > _LONGEST_LIST:
            return f"{', '.join(shown)}, {last} another that is listed"
        shown.append(word)
    return f" {last} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
