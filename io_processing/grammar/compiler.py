"""A JSON schema as rules. They may allow less than the schema does, such as no unlisted key, but never more."""

from functools import cache
from itertools import combinations

from io_processing.ebnf.notation import Notation
from io_processing.ebnf.rules import EMPTY, NEVER, Row, Rules
from io_processing.grammar import scalars
from io_processing.grammar.constraints import MAX_NESTING, OURS, Budget, ClientSchema, Constraints, Part
from io_processing.grammar.objects import Objects, property_of
from io_processing.grammar.scalars import Scalars
from io_processing.json_schema import Path

_UNIONS = "anyOf", "oneOf"
_MOST_DISTINCT = 8  # values in a set; each subset of them takes a rule
_AN_OBJECT = Constraints([Part(OURS, {"type": "object"})])
_LISTED_KEYS_ONLY = Constraints([Part(OURS, {"type": "object", "unevaluatedProperties": False})])


class Compiler:
    """With `any_order`, the keys of an object need not follow the order of the schema."""

    def __init__(self, rules: Rules, schema: ClientSchema, budget: Budget, *, any_order: bool = False) -> None:
        self._rules, self._schema = rules, schema
        self._scalars = Scalars(rules, schema, budget)
        self._objects = Objects(rules, schema, self._scalars, self._row, any_order)
        self._depth = 0

    def document(self, notation: Notation) -> Row:
        row = self._row(self._schema.read(), notation)
        if not self._rules.is_possible(row):
            self._schema.give_up((), "no value of finite size satisfies the schema")
        return row

    def arguments(self, notation: Notation) -> Row:
        constraints = self._schema.read()
        # Deeper down, an object with an empty list of properties is free. Here it is a tool without parameters.
        is_closed = constraints.having("properties") and not constraints.having("additionalProperties")
        row = self._row(constraints + (_LISTED_KEYS_ONLY if is_closed else _AN_OBJECT), notation)
        if self._rules.is_possible(row):
            return row
        self._schema.give_up((), "no object of finite size satisfies the schema")
        return self.any_arguments(notation)

    def any_arguments(self, notation: Notation) -> Row:
        return self._row(_AN_OBJECT, notation)

    def _row(self, constraints: Constraints, notation: Notation) -> Row:
        def build() -> Row:
            if constraints.parts and self._depth >= MAX_NESTING:
                self._schema.give_up(constraints.parts[0].path, f"it is nested more than {MAX_NESTING} levels deep")
                return self._row(Constraints(), notation)
            self._depth += 1
            row = self._alternatives(constraints, notation)
            self._depth -= 1
            return row

        owner = self if constraints.parts else None  # all schemas share the rules of a free value
        return self._rules.recursive((owner, constraints.identity, notation), build)

    def _alternatives(self, constraints: Constraints, notation: Notation) -> Row:
        for keyword in _UNIONS:
            for part in constraints.having(keyword):
                return self._union(constraints.without(keyword, of=part), (*part.path, keyword), part, notation)
        if (row := self._listed(constraints, notation)) is not None:
            return row
        constraints = constraints.without("enum", "const")
        types = constraints.types
        if "number" in types:
            types.remove("integer")
        if not constraints.having("type"):  # the keywords show what was meant
            types = [kind for kind in types if constraints.without("format").constrains(kind)] or types
        return self._rules.choice(*(self._of_type(kind, constraints, notation) for kind in types))

    def _union(self, common: Constraints, path: Path, part: Part, notation: Notation) -> Row:
        count = len(part.keywords[str(path[-1])])
        branches = [common + self._schema.at([(*path, index)]) for index in range(count)]
        if path[-1] == "oneOf":
            branches = self._made_exclusive(branches, path)
        return self._rules.choice(*(self._row(branch, notation) for branch in branches))

    def _made_exclusive(self, branches: list[Constraints], path: Path) -> list[Constraints]:
        """If only an optional property tells the branches apart, it is required."""
        if self._all_apart(branches):
            return branches
        for name in next((branch.properties for branch in branches if branch.properties), ()):
            demand = Constraints([Part((*OURS, name), {"required": [name]})])
            stricter = [branch + demand if name in branch.properties else branch for branch in branches]
            if self._all_apart(stricter):
                return stricter
        self._schema.defer(path, "a value could fit several branches; use anyOf, or give each a const property")
        return branches

    def _all_apart(self, branches: list[Constraints]) -> bool:
        listed = [values for values in map(scalars.choices, branches) if values is not None]
        if len(listed) == len(branches):
            return not scalars.share_a_value(listed)
        return all(self._are_apart(*pair, 0) for pair in combinations(branches, 2))

    def _listed(self, constraints: Constraints, notation: Notation) -> Row | None:
        values = scalars.choices(constraints)
        if values is None:
            return None
        kinds = {"array" if isinstance(value, list) else "object" for value in values if isinstance(value, list | dict)}
        if any(constraints.without("unevaluatedProperties").constrains(kind) for kind in kinds):
            self._schema.defer(constraints.place_of("enum", "const"), "it cannot go with items or properties")
            return None
        if not values and self._scalars.contradiction(
            constraints, ("enum", "const"), "no value fits the other keywords"
        ):
            return None
        return self._rules.choice(*(notation.constant(self._rules, value) for value in values))

    def _of_type(self, kind: str, constraints: Constraints, notation: Notation) -> Row:
        match kind:
            case "object":
                return self._objects.row(constraints, notation)
            case "array":
                return self._array(constraints, notation)
            case "string":
                row = self._scalars.string(constraints, notation.quotings)
                return notation.string(self._rules) if row is None else row
            case "number" | "integer":
                return self._scalars.number(constraints, notation, whole=kind == "integer")
        values = [None] if kind == "null" else [True, False]
        return self._rules.choice(*(notation.constant(self._rules, value) for value in values))

    def _array(self, constraints: Constraints, notation: Notation) -> Row:
        rules, comma = self._rules, notation.comma(self._rules)
        least, most = constraints.counts("Items")
        if most is not None and least > most:
            if not self._scalars.contradiction(constraints, ("maxItems",), "it is below minItems"):
                return NEVER
            least, most = 0, None
        if most == 0:
            return notation.array(rules, EMPTY)

        def asked_of(index: int) -> Constraints:
            return self._schema.at([path for part in constraints.parts if (path := item_path(part, index))])

        def item(index: int) -> Row:
            return self._row(asked_of(index), notation.inner)

        tuples = [items for items in constraints.all("prefixItems") + constraints.all("items") if type(items) is list]
        if most != 1 and any(constraints.all("uniqueItems")):
            if not tuples and (values := _few_scalars(asked_of(0))):
                return notation.array(rules, self._distinct(values, least, most, notation), or_empty=least == 0)
            reason = f"it is supported only for an enum of up to {_MOST_DISTINCT} values"
            self._schema.defer(constraints.place_of("uniqueItems"), reason)
        spelled_out = max([1, *map(len, tuples)])
        spelled_out = min(spelled_out, most or spelled_out)
        rest = EMPTY
        if most != spelled_out:
            rest = rules.repeat(comma + item(spelled_out), max(least - spelled_out, 0), most and most - spelled_out)
        for index in reversed(range(1, spelled_out)):
            rest = rules.choice(comma + item(index) + rest, EMPTY if index >= least else NEVER)
        return notation.array(rules, item(0) + rest or NEVER, or_empty=least == 0)

    def _distinct(self, values: list[object], least: int, most: int | None, notation: Notation) -> Row:
        """One or more of the values, in any order, and none twice."""
        rules, comma = self._rules, notation.comma(self._rules)
        items = tuple(dict.fromkeys(notation.inner.constant(rules, value) for value in values))

        @cache
        def after(left: tuple[Row, ...]) -> Row:
            count = len(items) - len(left)
            more = NEVER if count == most else comma + one_of(left)
            return rules.named(rules.choice(more, EMPTY if count >= least else NEVER))

        def one_of(left: tuple[Row, ...]) -> Row:
            return rules.choice(*(item + after(tuple(other for other in left if other != item)) for item in left))

        return one_of(items)

    def _are_apart(self, first: Constraints, second: Constraints, depth: int) -> bool:
        """Whether it is certain that nothing written for the one would satisfy the other."""
        shared = set(first.types) & set(second.types)
        listed = scalars.choices(first), scalars.choices(second)
        if listed[0] is not None and listed[1] is not None:
            return not scalars.share_a_value([listed[0], listed[1]])
        for values, other in zip(listed, (second, first), strict=True):
            if values is not None:
                return not any(scalars.admits(other, value) for value in values)
        if "object" not in shared or depth > 2:
            return not shared
        if shared != {"object"} and (first.having("type") or second.having("type")):
            return False
        for name in set(first.required) & set(second.required):
            one, another = (property_of(self._schema, branch, name) for branch in (first, second))
            if self._are_apart(one, another, depth + 1):
                return True
        return _lacks_a_required_key(first, second) and _lacks_a_required_key(second, first)


def _few_scalars(constraints: Constraints) -> list[object]:
    """The values that are allowed, if they are listed and few."""
    values = [] if constraints.having(*_UNIONS) else scalars.choices(constraints) or []
    if len(values) > _MOST_DISTINCT or any(isinstance(value, list | dict) for value in values):
        return []
    return list({scalars.canonical(value): value for value in values}.values())


def _lacks_a_required_key(written: Constraints, other: Constraints) -> bool:
    is_closed = bool(written.properties) and not any(
        value is not False for value in written.all("additionalProperties")
    )
    can_write = {*written.properties, *written.required}
    return is_closed and not written.having(*_UNIONS) and not can_write.issuperset(other.required)


def item_path(part: Part, index: int) -> Path | None:
    is_old_tuple = isinstance(part.keywords.get("items"), list)
    first, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
    if index < len(part.keywords.get(first, ())):
        return *part.path, first, index
    return next(((*part.path, keyword) for keyword in (rest, "unevaluatedItems") if keyword in part.keywords), None)
