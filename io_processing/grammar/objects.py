"""What a schema says of objects: which keys are written, and in what order."""

from collections.abc import Callable, Collection, Mapping
from functools import cache

from io_processing.ebnf.notation import Notation
from io_processing.ebnf.rules import EMPTY, NEVER, Row, Rules
from io_processing.grammar import scalars
from io_processing.grammar.constraints import ClientSchema, Constraints, Part
from io_processing.grammar.scalars import Scalars
from io_processing.json_schema import Path

_MOST_SHUFFLED = 4  # each subset of the keys takes a rule
_Compile = Callable[[Constraints, Notation], Row]


class Objects:
    """`value` gives the rules of a member's value."""

    def __init__(self, rules: Rules, schema: ClientSchema, scalars: Scalars, value: _Compile, any_order: bool) -> None:
        self._rules, self._schema, self._scalars, self._value = rules, schema, scalars, value
        self._any_order = any_order

    def row(self, constraints: Constraints, notation: Notation) -> Row:
        rules, comma = self._rules, notation.comma(self._rules)
        required = self._required(constraints)
        members = {}
        for name in dict.fromkeys([*constraints.properties, *required]):
            value = self._value(property_of(self._schema, constraints, name), notation.inner)
            members[name] = rules.named(notation.member(rules, notation.key(rules, name), value))
        other = self._other_member(constraints, notation, list(members))

        least, most = constraints.counts("Properties")
        if least > max(len(required), 1):
            self._schema.defer(constraints.place_of("minProperties"), "above 1, it needs as many required keys")
        if not members:
            # A key may come twice, so counting them only steers the model, and a check has the last word.
            more = max(least - 1, 0) if self._schema.is_checked and (most is None or least <= most) else 0
            inside = NEVER if most == 0 else other + rules.repeat(comma + other, more, most and most - 1)
            return notation.object(rules, inside, or_empty=not least)
        if most is not None and most < len(members):
            self._schema.defer(constraints.place_of("maxProperties"), "it is below the number of properties")
        arrange = self._shuffled if self._any_order else self._in_order
        inside = arrange(members, required, other if most is None else NEVER, comma)
        return notation.object(rules, inside, or_empty=not required and not least)

    def _required(self, constraints: Constraints) -> list[str]:
        listed = constraints.properties
        unlisted = [name for name in constraints.required if name not in listed]
        is_open = any(value is not False for value in constraints.all("additionalProperties"))
        is_closed = any(value is False for value in constraints.all("additionalProperties"))
        # In a loose schema, this is more often a slip than a demand.
        is_slip = (is_closed and not constraints.is_combined) or (listed and not is_open and not self._schema.strict)
        if unlisted and is_slip and not constraints.having("patternProperties"):
            self._schema.give_up(constraints.place_of("required"), f"{unlisted[0]!r} is not among the properties")
            return [name for name in constraints.required if name in listed]
        return constraints.required

    def _other_member(self, constraints: Constraints, notation: Notation, taken: list[str]) -> Row:
        """A member whose key the schema does not list. Beside listed ones, it is offered only if the schema does."""
        rules = self._rules
        names = self._schema.at((*part.path, "propertyNames") for part in constraints.having("propertyNames"))
        patterns = [(part, source) for part in constraints.parts for source in _patterns(part)]
        for part, source in patterns:
            if reason := scalars.unreadable(source):
                self._scalars.leave_pattern((*part.path, "patternProperties", source), source, reason)
        listed_names = scalars.choices(names)
        if not all(scalars.admits(names, name) and (listed_names is None or name in listed_names) for name in taken):
            self._schema.defer(constraints.place_of("propertyNames"), "a listed property does not fit it")

        keywords = "additionalProperties", "unevaluatedProperties"
        if any(value is False for value in constraints.all("unevaluatedProperties")) and not patterns:
            return NEVER
        paths = [(*part.path, keyword) for keyword in keywords for part in constraints.having(keyword)]
        key: Row | None = None
        if taken:
            if not paths or patterns or names.constrains("string") or listed_names is not None:
                return NEVER
        elif patterns:
            if len(patterns) > 1:
                self._schema.defer(constraints.place_of("patternProperties"), "only one pattern is supported")
                return notation.member(rules, notation.other_key(rules, []), self._value(Constraints(), notation.inner))
            [(part, source)] = patterns
            place = *part.path, "patternProperties", source
            paths = [place, *(path for path in paths if path[:-1] != part.path and path[-1] == keywords[0])]
            key = self._key(names + Constraints([Part(place, {"pattern": source})]), notation)
        else:
            key = self._key(names, notation)
        value = self._value(self._schema.at(paths), notation.inner)
        return rules.named(notation.member(rules, notation.other_key(rules, taken) if key is None else key, value))

    def _key(self, names: Constraints, notation: Notation) -> Row | None:
        if names.having("anyOf", "oneOf"):
            self._schema.defer(names.place_of("anyOf", "oneOf"), "it is not supported for the names of properties")
        if (listed := scalars.choices(names)) is not None:
            return self._rules.choice(*(notation.key(self._rules, name) for name in listed if isinstance(name, str)))
        return self._scalars.string(names, [notation.key_quoting]) if "string" in names.types else NEVER

    def _in_order(self, members: Mapping[str, Row], required: Collection[str], other: Row, comma: Row) -> Row:
        rules = self._rules
        rest = EMPTY if other == NEVER else rules.loop(comma + other)
        first = other + rest
        for name, member in reversed(list(members.items())):
            may_skip = name not in required
            first = rules.choice(member + rest, first if may_skip else NEVER)
            rest = rules.named(rules.choice(comma + member + rest, rest if may_skip else NEVER))
        return first

    def _shuffled(self, members: Mapping[str, Row], required: Collection[str], other: Row, comma: Row) -> Row:
        """A model that is held to an order loses the keys that it meant to come back to.

        A few keys are followed exactly. Of more, only the required ones are, and the others may stand anywhere.
        """
        rules = self._rules
        followed = tuple(name for name in members if len(members) <= _MOST_SHUFFLED or name in required)
        free = rules.choice(other, *(member for name, member in members.items() if name not in followed))
        in_turn = len(followed) > _MOST_SHUFFLED

        def one_more(left: tuple[str, ...]) -> Row:
            names = left[:1] if in_turn else left
            return rules.choice(*(members[name] + after(tuple(key for key in left if key != name)) for name in names))

        @cache
        def after(left: tuple[str, ...]) -> Row:
            rest = rules.choice(comma + one_more(left), NEVER if any(name in required for name in left) else EMPTY)
            return rules.named(rest) if free == NEVER else rules.loop(comma + free, then=rest)

        for start in reversed(range(len(followed) * in_turn)):  # from the end, so that the recursion stays shallow
            after(followed[start:])
        return rules.choice(one_more(followed), NEVER if free == NEVER else free + after(followed))


def property_of(schema: ClientSchema, constraints: Constraints, name: str) -> Constraints:
    paths: list[Path] = []
    for part in constraints.parts:
        own = [("patternProperties", source) for source in _patterns(part) if scalars.matches(source, name)]
        own += [("properties", name)] * (name in part.keywords.get("properties", ()))
        paths += [(*part.path, *steps) for steps in own]
        if not own and "additionalProperties" in part.keywords:
            paths.append((*part.path, "additionalProperties"))
    return schema.at(paths)


def _patterns(part: Part) -> Collection[str]:
    return list(part.keywords.get("patternProperties", ()))
