"""What a tool's schema says of a value that could be read in several ways: raw text, or a number such as `07`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from io_processing.conversation import JsonObject
from io_processing.json_schema import TYPES, follow, type_of
from io_processing.syntaxes import literals
from io_processing.syntaxes.base import Attempt, BrokenCall
from io_processing.syntaxes.literals import Number, Value

_WHOLE = re.compile(r"-?\d+(?:\.0+)?(?:[eE]\+?\d+)?")
_NUMERALS = "+-.0123456789"
_INITIALS = {"object": "{", "array": "{[", "number": _NUMERALS, "integer": _NUMERALS}  # of each type's literals


class Place:
    """What may stand at one place in the arguments. Any part of a client's schema may be malformed or circular."""

    def __init__(self, root: JsonObject, schemas: Iterable[object]) -> None:
        self._root = root
        self.schemas = list(_branches(root, schemas))
        self.types = {name for schema in self.schemas for name in _types(schema)}
        self._members: dict[str, Place] = {}

    @cached_property
    def item(self) -> "Place":
        return Place(self._root, (schema.get("items") for schema in self.schemas if "prefixItems" not in schema))

    @cached_property
    def choices(self) -> set[str]:
        return {choice for schema in self.schemas for choice in _choices(schema) if isinstance(choice, str)}

    def member(self, key: str) -> "Place":
        if key not in self._members:
            self._members[key] = Place(self._root, _declarations(self.schemas, key))
        return self._members[key]

    def fitted(self, value: Value) -> Value:
        """With `07` as 7 where a number is wanted, and 7 as "7" where a string is. Another `07` is a BrokenCall."""
        wants_text = self.types - {"null"} == {"string"}
        match value:
            case Number() if value != value.unpadded:
                if "string" in self.types or self.types.isdisjoint(("integer", "number")):
                    raise BrokenCall
                return value.unpadded
            case Number() if wants_text:
                return value.written or value.digits
            case bool() if wants_text:
                return str(value) if str(value) in self.choices else str(value).lower()
            case list():
                return list(map(self.item.fitted, value))
            case dict():
                return {key: self.member(key).fitted(item) for key, item in value.items()}
        return value


class ParameterTypes:
    def __init__(self, parameters: JsonObject) -> None:
        self.arguments = Place(parameters, [parameters])
        declarations = (schema.get("properties") for schema in self.arguments.schemas)
        self.names = dict.fromkeys(key for keys in declarations if isinstance(keys, Mapping) for key in keys).keys()

    @classmethod
    def of(cls, name: str, attempt: Attempt) -> "ParameterTypes":
        """An unlisted tool declares nothing."""
        return cls(attempt.tools[name].parameters if name in attempt.tools else {})

    def convert(self, key: str, text: str) -> Value:
        """Text that does not fit the schema stays a string."""
        place = self.arguments.member(key)
        types = place.types
        if types == {"string"} or text in place.choices:
            return text
        try:
            value = place.fitted(literals.parse_text(text))
        except BrokenCall:
            return text
        if not types:
            return value if literals.is_json(text) else text
        if not types.issubset(TYPES):  # such as "float" or "dict"
            return text if isinstance(value, str) else value
        return value if _fits(value, types) else text

    def stays_text(self, key: str, beginning: str) -> bool:
        """Whether `convert` leaves every text that begins like this as it is."""
        types = self.arguments.member(key).types
        if types == {"string"}:
            return True
        allowed = types if types and types.issubset(TYPES) else TYPES
        initials = "(" + "".join(_INITIALS.get(name, "") for name in allowed) + ("" if types else '"')
        start = beginning.strip()
        return not any(word.startswith(start) for word in literals.WORDS) and start[0] not in initials


def _branches(root: JsonObject, schemas: Iterable[object]) -> Iterator[JsonObject]:
    """The schemas, and all that they refer to or combine."""
    pending, seen = list(schemas), set()
    while pending:
        schema = pending.pop()
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            reference = schema.get("$ref")
            if isinstance(reference, str) and reference.startswith("#") and (to := follow(root, reference)):
                pending.append(to[1])
            pending += [branch for key in ("anyOf", "oneOf", "allOf") for branch in _listed(schema.get(key))]


def _types(schema: JsonObject) -> list[str]:
    declared = schema.get("type")
    names = [declared] if isinstance(declared, str) else [name for name in _listed(declared) if isinstance(name, str)]
    names = names or [type_of(choice) for choice in _choices(schema)]
    return [*names, "null"] if names and schema.get("nullable") is True else names


def _declarations(schemas: Sequence[JsonObject], key: str) -> list[object]:
    listed = (schema.get("properties") for schema in schemas)
    declared = [properties[key] for properties in listed if isinstance(properties, Mapping) and key in properties]
    return declared or [schema.get("additionalProperties") for schema in schemas if "patternProperties" not in schema]


def _choices(schema: JsonObject) -> list[object]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else []


def _fits(value: Value, types: set[str]) -> bool:
    """A string never does: it is written without quotes, so any quotes are part of it."""
    if isinstance(value, Number):
        return "number" in types or ("integer" in types and bool(_WHOLE.fullmatch(value.digits)))
    return not isinstance(value, str) and type_of(value) in types
