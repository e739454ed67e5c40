"""Walks a value beside its schema."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain, islice
from typing import Any

from io_processing.grammar import matching, scalars
from io_processing.grammar.compiler import item_path
from io_processing.grammar.constraints import Constraints, Part
from io_processing.json_schema import Path
from io_processing.validation.level import Clock, Level, Reader, Source, Undecided
from io_processing.validation.wording import (
    LIMITS,
    Fault,
    missing,
    must_be,
    must_match,
    quoted,
    unknown_key,
    with_article,
)

MOST_BREACHES = 5
_DEEPEST = 64

_ROOT = Source(((),))
_DEPENDENCIES = "dependencies", "dependentRequired", "dependentSchemas"
_FOR_OTHER_KEYS = "additionalProperties", "unevaluatedProperties"
_MAY_DECLARE = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "properties", "patternProperties"}
_MAY_DECLARE |= {*_FOR_OTHER_KEYS}


class Check:
    """Of one value. A fault is certain, but a value may pass because it could not be judged.

    An `exact` check reads the schema by the letter, and raises Undecided rather than let a value pass unjudged.
    """

    def __init__(self, schema: object, *, exact: bool = False) -> None:
        self._exact, self._clock = exact, Clock(exact=exact)
        reader = Reader.of(schema, self._clock)
        reader.read()
        if exact and reader.loosened:
            raise Undecided
        self._root = True if () in reader.loosened else schema  # too large, or no schema
        self._levels: dict[Source, Level] = {}
        self._doubts = 0  # how often something has passed unjudged

    def document(self, value: object) -> Iterator[Fault]:
        if self._exact or not self._level(_ROOT).is_forbidden:
            yield from self._faults(value, _ROOT, (), 0)

    def arguments(self, value: object) -> Iterator[Fault]:
        if not isinstance(value, dict):
            yield must_be((), ["an object"])
            return
        refused = set()
        for fault in self.document(value):
            if fault.where or not fault.allowed:  # arguments cannot be of another type
                refused.add(fault.where)
                yield fault
        yield from (fault for fault in self._undeclared(value, self._level(_ROOT), ()) if fault.where not in refused)

    def _level(self, source: Source) -> Level:
        self._clock.watch()
        if source not in self._levels:
            self._levels[source] = Level(Reader.of(self._root, self._clock), source, exact=self._exact)
            if self._levels[source].unread:
                self._pass_unjudged()
        return self._levels[source]

    def _pass_unjudged(self) -> None:
        if self._exact:
            raise Undecided
        self._doubts += 1

    def _faults(self, value: Any, source: Source, where: Path, depth: int) -> Iterator[Fault]:
        level = self._level(source)
        self._doubts += not level.is_exact
        if level.is_forbidden:
            yield Fault(where, "must be left out")
        elif depth > _DEEPEST or (isinstance(value, float) and not math.isfinite(value)):
            self._pass_unjudged()
        elif value is None and level.is_nullable:
            return
        elif fault := self._own_fault(value, level, where):
            yield fault
        else:
            if isinstance(value, dict):
                yield from self._object(value, level, where, depth + 1)
            elif isinstance(value, list):
                yield from self._array(value, level, where, depth + 1)
            for paths in _unions(level.constraints):
                branches = [Source((path,), level) for path in paths]
                yield from self._union(value, branches, where, depth + 1)
                is_exclusive = self._exact and paths[0][-2] == "oneOf"
                if is_exclusive and sum(bool(self._fits(value, branch, depth + 1)) for branch in branches) > 1:
                    yield Fault(where, 'must fit only one of the forms under "oneOf"')
            yield from self._conditions(value, level, where, depth + 1)
            if self._exact and isinstance(value, dict | list):
                yield from self._unevaluated(value, level, where, depth + 1)

    def _fits(self, value: object, source: Source, depth: int) -> bool | None:
        """None if it is in doubt, as under `not` or `if` leniency would turn into strictness."""
        doubts = self._doubts
        if next(self._faults(value, source, (), depth), None):
            return False
        return True if self._exact or self._doubts == doubts else None

    def _own_fault(self, value: Any, level: Level, where: Path) -> Fault | None:
        if not self._exact and level.lists(value):
            self._doubts += bool(level.constraints.having("pattern"))
            return None
        for validator in level.validators:
            self._clock.watch()
            for error in validator.iter_errors(value):
                if error.validator in LIMITS:
                    return Fault(where, LIMITS[error.validator].format(quoted(error.validator_value)))
                allowed = map(quoted, level.choices) if level.choices else map(with_article, level.types)
                return must_be(where, allowed, is_tag=len(level.choices) == 1)
        for pattern in level.constraints.all("pattern") if isinstance(value, str) else ():
            if self._matches(pattern, value) is False:
                return must_match(where, pattern)
        for step in level.constraints.all("multipleOf") if type(value) in (int, float) else ():
            if Fraction(repr(value)) % Fraction(repr(step)):  # in floats, 0.07 is no multiple of 0.01
                return Fault(where, f"must be a multiple of {quoted(step)}")
        return None

    def _object(self, value: Mapping[str, object], level: Level, where: Path, depth: int) -> Iterator[Fault]:
        constraints = level.constraints
        needed = [name for _, names in _dependencies(constraints, value) if isinstance(names, list) for name in names]
        for name in (*level.required, *(name for name in needed if isinstance(name, str))):
            if name in value:
                continue
            if not self._exact and self._level(self._member(constraints, name)).is_forbidden:
                self._doubts += 1
            else:
                yield missing((*where, name))
        required = set(constraints.required)
        naming = Source(tuple((*part.path, "propertyNames") for part in constraints.having("propertyNames")))
        for key, member in value.items():
            source, place = self._member(constraints, key), (*where, key)
            inner = self._level(source)
            is_unlisted = inner.is_forbidden and source.paths[0][-1] == "additionalProperties"
            if not self._exact and (
                (inner.is_forbidden if key in required else inner.defaults_to(member))  # which is as if left out
                or (is_unlisted and any(branch.declares(key) for branch in self._branches(level)))
            ):
                self._doubts += 1
            elif is_unlisted:
                yield unknown_key(place, constraints.properties)
            elif naming.paths and (fault := next(self._faults(key, naming, place, depth), None)):
                yield Fault(place, f"is a key that {fault.demand}")
            else:
                for fault in self._faults(member, source, place, depth):
                    is_blank = key not in required and member in (None, "")  # so the model has no value to give
                    yield (
                        replace(fault, demand=f"{fault.demand}, or be left out")
                        if is_blank and fault.allowed
                        else fault
                    )
        if not self._exact and False in constraints.all("unevaluatedProperties"):
            yield from self._undeclared(value, level, where)

    def _member(self, constraints: Constraints, key: str) -> Source:
        """A part that is closed to a key which another part lists is taken for a slip."""
        listed, others = list[Path](), list[Path]()
        for part in constraints.parts:
            matches = {it: self._matches(it, key) for it in part.keywords.get("patternProperties", ())}
            listed += [(*part.path, "patternProperties", pattern) for pattern in matches if matches[pattern]]
            if key in part.keywords.get("properties", ()):
                listed.append((*part.path, "properties", key))
            elif "additionalProperties" in part.keywords and all(it is False for it in matches.values()):
                others.append((*part.path, "additionalProperties"))
        self._doubts += bool(listed and others)
        return Source(tuple(listed + others if self._exact else listed or others))

    def _branches(self, level: Level) -> list[Level]:
        """The level, and all that may apply to the same value."""
        levels, seen = [level], set[Path]()
        for outer in levels:
            paths = [path for path in _branch_paths(outer.constraints) if path not in seen]
            seen.update(paths)
            levels += [self._level(Source((path,), outer)) for path in paths]
        return levels

    def _undeclared(self, value: Mapping[str, object], level: Level, where: Path) -> Iterator[Fault]:
        """The keys that no branch mentions, if the schema lists properties and leaves no room for others."""
        branches = [it for it in self._branches(level) if "object" in it.types and not it.is_forbidden]
        together = Constraints([part for branch in branches for part in branch.constraints.parts])
        is_open = any(it is not False for keyword in _FOR_OTHER_KEYS for it in together.all(keyword))
        if is_open or not together.having("properties") or any(branch.unread & _MAY_DECLARE for branch in branches):
            return
        says_more = "properties", "required", "anyOf", "oneOf", "if"
        if not level.constraints.having("properties") and not all(it.constraints.having(*says_more) for it in branches):
            return  # one branch takes any object
        names = {*together.properties, *together.required}
        patterns = [pattern for group in together.all("patternProperties") for pattern in group]
        for key in value:
            if key not in names and all(self._matches(pattern, key) is False for pattern in patterns):
                yield unknown_key((*where, key), together.properties)

    def _array(self, value: Sequence[object], level: Level, where: Path, depth: int) -> Iterator[Fault]:
        constraints, seen = level.constraints, set[str]()
        is_unique = any(constraints.all("uniqueItems"))
        # What `unevaluatedItems` applies to depends on the other parts and on the branches.
        parts = constraints.without("unevaluatedItems").parts
        for index, item in enumerate(value):
            paths = tuple(path for part in parts if (path := item_path(part, index)))
            yield from self._faults(item, Source(paths, item_of=level), (*where, index), depth)
            if is_unique:  # jsonschema's way is quadratic
                self._doubts += isinstance(item, dict | list)  # within which 1 and 1.0 are not seen to be equal
                if (text := scalars.canonical(item)) in seen and (self._exact or "Infinity" not in text):
                    yield Fault((*where, index), "must not repeat an earlier item")
                seen.add(text)
        for part in constraints.having("contains"):
            fits = [self._fits(item, Source(((*part.path, "contains"),)), depth) for item in value]
            least, most = part.keywords.get("minContains", 1), part.keywords.get("maxContains", math.inf)
            if not self._exact and (least > most or part.keywords["contains"] is False):
                self._doubts += 1
            elif len(fits) - fits.count(False) < least:
                yield Fault(where, f'must have at least {quoted(least)} item(s) as described under "contains"')
            elif fits.count(True) > most:
                yield Fault(where, f'must have at most {quoted(most)} item(s) as described under "contains"')

    def _union(self, value: object, branches: Sequence[Source], where: Path, depth: int) -> Iterator[Fault]:
        """`oneOf` is read as `anyOf`, which is what most authors mean. The faults are those of the nearest branch."""
        tries = []
        for branch in branches:
            if self._exact or not self._level(branch).is_forbidden:
                tries.append(list(islice(self._faults(value, branch, where, depth), MOST_BREACHES)))
                if not tries[-1]:
                    return
        self._doubts += not tries
        near = [faults for faults in tries if not (faults[0].allowed and faults[0].where == where)]
        tags = [next((fault for fault in faults if fault.is_tag), None) for faults in near]
        if meant := [faults for faults, tag in zip(near, tags, strict=True) if not tag]:
            yield from min(meant, key=len)
        elif misses := [tag for tag in tags if tag] or [faults[0] for faults in tries]:
            place = misses[0].where
            yield must_be(place, (words for miss in misses if miss.where == place for words in miss.allowed))

    def _conditions(self, value: object, level: Level, where: Path, depth: int) -> Iterator[Fault]:
        constraints = level.constraints
        for part in constraints.having("not"):
            if self._fits(value, Source(((*part.path, "not"),), level), depth):
                yield Fault(where, f"must not be {quoted(part.keywords['not'])}")
        for path in self._consequences(value, level, depth):
            yield from self._faults(value, Source((path,), level), where, depth)

    def _consequences(self, value: object, level: Level, depth: int) -> list[Path]:
        """The schemas that apply because of the value's keys, or because of an `if`."""
        paths = [path for path, demand in _dependencies(level.constraints, value) if not isinstance(demand, list)]
        for part in level.constraints.having("if"):
            fits = self._fits(value, Source(((*part.path, "if"),), level), depth)
            if fits is not None and (keyword := "then" if fits else "else") in part.keywords:
                paths.append((*part.path, keyword))
        return paths

    def _unevaluated(self, value: Any, level: Level, where: Path, depth: int) -> Iterator[Fault]:
        keyword = _unevaluated_keyword(value)
        for part in level.constraints.having(keyword):
            evaluated = self._evaluated(value, part.path, depth, apart_from=part)
            for key in _keys(value):
                if key not in evaluated:
                    yield from self._faults(value[key], Source(((*part.path, keyword),)), (*where, key), depth)

    def _evaluated(self, value: Any, path: Path, depth: int, apart_from: Part | None = None) -> set[str | int]:
        """The keys or indices of which a schema, or a branch of it that the value fits, says something."""
        level, keyword = self._level(Source((path,))), _unevaluated_keyword(value)
        constraints = level.constraints.without(keyword, of=apart_from) if apart_from else level.constraints
        if constraints.having(keyword):
            return set(_keys(value))
        found: set[str | int]
        if isinstance(value, dict):
            found = {key for key in value if self._member(constraints, key).paths}
        else:
            found = {index for index in range(len(value)) if any(item_path(it, index) for it in constraints.parts)}
            for part in constraints.having("contains"):
                wanted = Source(((*part.path, "contains"),))
                found.update(index for index, item in enumerate(value) if self._fits(item, wanted, depth))
        branches = [*chain(*_unions(constraints)), *((*part.path, "if") for part in constraints.having("if"))]
        for branch in (*branches, *self._consequences(value, level, depth)):
            if self._fits(value, Source((branch,)), depth):
                found |= self._evaluated(value, branch, depth + 1)
        return found

    def _matches(self, pattern: str, text: str) -> bool | None:
        self._clock.watch()
        is_clear = self._exact or not matching.is_ambiguous(pattern, text)
        if (matches := matching.search(pattern, text) if is_clear else None) is None:
            self._pass_unjudged()
        return matches


def _unevaluated_keyword(value: object) -> str:
    return "unevaluatedProperties" if isinstance(value, dict) else "unevaluatedItems"


def _keys(value: Mapping[str, object] | Sequence[object]) -> Iterable[str | int]:
    return value if isinstance(value, Mapping) else range(len(value))


def _unions(constraints: Constraints) -> Iterator[list[Path]]:
    for keyword in ("anyOf", "oneOf"):
        for part in constraints.having(keyword):
            yield [(*part.path, keyword, index) for index in range(len(part.keywords[keyword]))]


def _dependencies(constraints: Constraints, value: object = ...) -> Iterator[tuple[Path, Any]]:
    """The lists of names and the schemas that the keys of the value bring with them. Without a value, all."""
    for keyword in _DEPENDENCIES:
        for part in constraints.having(keyword):
            for key, demand in part.keywords[keyword].items():
                if value is ... or (isinstance(value, dict) and key in value):
                    yield (*part.path, keyword, key), demand


def _branch_paths(constraints: Constraints) -> Iterator[Path]:
    yield from (path for paths in _unions(constraints) for path in paths)
    yield from ((*part.path, keyword) for keyword in ("if", "then", "else") for part in constraints.having(keyword))
    yield from (path for path, demand in _dependencies(constraints) if not isinstance(demand, list))
