"""What a schema says of strings, numbers and fixed values."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

from io_processing.ebnf.notation import Notation
from io_processing.ebnf.quoting import Quoting, length_cost
from io_processing.ebnf.rules import NEVER, Row, Rules
from io_processing.grammar import matching, numbers
from io_processing.grammar.constraints import Budget, ClientSchema, Constraints
from io_processing.grammar.patterns import FORMATS, Pattern
from io_processing.json_schema import Path, type_of

_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_MOST_MULTIPLES = 1000
_LONGEST_COUNTED = 256  # Counting slows each step a little, which is not worth it for a bound that is seldom reached.


class Scalars:
    def __init__(self, rules: Rules, schema: ClientSchema, budget: Budget) -> None:
        self._rules, self._schema, self._budget = rules, schema, budget

    def contradiction(self, constraints: Constraints, keywords: tuple[str, ...], reason: str) -> bool:
        """Gives whether to go on without the keywords. Between the parts of a combination, a clash is no mistake."""
        if constraints.is_combined:
            return False
        self._schema.give_up(constraints.place_of(*keywords), reason)
        return True

    def string(self, constraints: Constraints, quotings: Sequence[Quoting]) -> Row | None:
        """None stands for any string."""
        rules, lengths = self._rules, ("maxLength", "minLength")
        least, most = constraints.counts("Length")
        if most is not None and least > most:
            return None if self.contradiction(constraints, lengths, "it is below minLength") else NEVER
        if patterns := self._patterns(constraints):
            (path, pattern), *others = patterns
            for other, _ in others:
                if other[-1] == "pattern":  # a format yields to a pattern, which says more exactly what is meant
                    self._schema.defer(other, "a string can follow only one pattern")
            try:
                if not pattern.limit_length(least, most):
                    reason = "it cannot be enforced together with this pattern or format"
                    self._schema.defer(constraints.place_of(*lengths), reason)
            except ValueError as error:
                self._schema.give_up(constraints.place_of(*lengths), str(error))
            if self._budget.affords(self._schema, path, pattern.cost * len(quotings)):
                return rules.choice(*(pattern.row(rules, quoting) for quoting in quotings))
        if most is not None and most > _LONGEST_COUNTED and not self._schema.strict:
            self._schema.give_up(constraints.place_of("maxLength"), f"above {_LONGEST_COUNTED}, it needs strict")
            most = None
        if not least and most is None:
            return None
        cost = length_cost(least, most) * len(quotings)
        if not self._budget.affords(self._schema, constraints.place_of(*lengths), cost):
            return None
        return rules.choice(*(quoting.of_length(rules, least, most) for quoting in quotings))

    def number(self, constraints: Constraints, notation: Notation, *, whole: bool) -> Row:
        least, most = bounds(constraints, whole=whole)
        steps = [Fraction(repr(step)) for step in constraints.all("multipleOf")]
        if steps and all(step.numerator == 1 for step in steps) and (whole or set(steps) == {1}):
            return self.number(constraints.without("multipleOf"), notation, whole=True)
        if steps and (multiples := _multiples(constraints, steps[0], least, most)):
            return self._rules.choice(*(notation.constant(self._rules, value) for value in multiples))
        if steps:
            reason = f"it needs a minimum and a maximum with 1 to {_MOST_MULTIPLES} multiples between them"
            self._schema.defer(constraints.place_of("multipleOf"), reason)
        row = (numbers.integers if whole else numbers.numbers)(self._rules, least, most)
        if row == NEVER and self.contradiction(constraints, _UPPER + _LOWER, "no number is within the bounds"):
            return self.number(constraints.without(*_UPPER, *_LOWER), notation, whole=whole)
        return row

    def leave_pattern(self, path: Path, source: str, reason: str) -> None:
        """One that no grammar can follow may still be one that a check can match."""
        can_match = matching.search(source, "") is not None
        (self._schema.defer if can_match else self._schema.give_up)(path, reason)

    def _patterns(self, constraints: Constraints) -> list[tuple[Path, Pattern]]:
        patterns: dict[str, tuple[Path, Pattern]] = {}
        for part in constraints.having("pattern"):
            path, source = (*part.path, "pattern"), part.keywords["pattern"]
            try:
                patterns[source] = path, Pattern(source)
            except ValueError as error:
                self.leave_pattern(path, source, str(error))
                if self._schema.is_checked:
                    with suppress(ValueError):
                        patterns[source] = path, Pattern(source, widened=True)
        formats = [part for part in constraints.having("format") if part.keywords["format"] in FORMATS]
        named = [((*part.path, "format"), Pattern(FORMATS[part.keywords["format"]], whole=True)) for part in formats]
        return [*patterns.values(), *named]


def choices(constraints: Constraints) -> list[object] | None:
    """The values that `enum` and `const` leave and the other keywords admit, or None if there is no such list."""
    lists = [*constraints.all("enum"), *([value] for value in constraints.all("const"))]
    if not lists:
        return None
    common = set.intersection(*({canonical(value) for value in values} for values in lists))
    return [value for value in lists[0] if canonical(value) in common and admits(constraints, value)]


def admits(constraints: Constraints, value: Any) -> bool:
    """As far as the value's type, and the keywords of strings and numbers, can tell."""
    kind = "integer" if isinstance(value, float) and value.is_integer() else type_of(value)
    if kind not in constraints.types or (kind == "number" and not math.isfinite(value)):
        return False
    if kind == "string":
        least, most = constraints.counts("Length")
        return _within(len(value), least, most) and all(matches(source, value) for source in constraints.all("pattern"))
    if kind in ("integer", "number"):
        divides = all(Fraction(repr(value)) % Fraction(repr(step)) == 0 for step in constraints.all("multipleOf"))
        return divides and _within(value, *bounds(constraints, whole=kind == "integer"))
    return True


def matches(source: str, text: str) -> bool:
    return bool(matching.search(source, text)) if unreadable(source) else Pattern(source).matches(text)


def unreadable(source: str) -> str:
    """Why the pattern cannot be used, or "" if it can."""
    try:
        Pattern(source)
    except ValueError as error:
        return str(error)
    return ""


def share_a_value(lists: Sequence[list[object]]) -> bool:
    sets = [set(map(canonical, values)) for values in lists]
    return len(set[str]().union(*sets)) < sum(map(len, sets))


def canonical(value: object) -> str:
    """To Python, True is 1. To JSON it is not, but 1.0 is."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)


def _within(value: float, least: float | None, most: float | None) -> bool:
    return (least is None or least <= value) and (most is None or value <= most)


def bounds(constraints: Constraints, *, whole: bool) -> tuple[Any, Any]:
    """Inclusive, and None where there is none."""

    def tightest(inclusive: str, exclusive: str, sign: int) -> Any:
        found = []
        for part in constraints.having(inclusive, exclusive):
            closed, opened = part.keywords.get(inclusive), part.keywords.get(exclusive)
            if isinstance(opened, bool):  # draft 4 marks the other keyword as exclusive
                opened = closed if opened else None
            if closed is not None:
                found.append(math.ceil(sign * closed) if whole else sign * closed)
            if opened is not None:
                steps_by_one = whole or abs(opened) > 1e300
                found.append(math.floor(sign * opened) + 1 if steps_by_one else math.nextafter(sign * opened, math.inf))
        return sign * max(found) if found else None

    return tightest(*_LOWER, 1), tightest(*_UPPER, -1)


def _multiples(constraints: Constraints, step: Fraction, least: float | None, most: float | None) -> list[float]:
    if least is None or most is None:
        return []
    first, last = math.ceil(Fraction(repr(least)) / step), math.floor(Fraction(repr(most)) / step)
    exact = [count * step for count in range(first, last + 1)] if last - first < _MOST_MULTIPLES else []
    values = [int(value) if value.denominator == 1 else float(value) for value in exact]
    return [value for value in values if admits(constraints, value)]
