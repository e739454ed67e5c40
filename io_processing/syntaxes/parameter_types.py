"""What a tool's schema says of a value that could be read in several ways: raw text, or a number such as `07`."""

import re
from collections.abc import Iterable, Iterator, Mapping

from io_processing.conversation import JsonObject
from io_processing.json_schema import TYPES, follow, type_of
from io_processing.syntaxes import literals
from io_processing.syntaxes.base import Attempt, BrokenCall
from io_processing.syntaxes.literals import Number, Value

_WHOLE = re.compile(r"-?\d+(?:\.0+)?(?:[eE]\+?\d+)?")
_NUMERALS = "+-.0123456789"
_INITIALS = {"object": "{", "array": "{[", "number": _NUMERALS, "integer": _NUMERALS}  # of each type's literals


class ParameterTypes:
    """Schemas come from clients, so any part of one may be missing, malformed or circular."""

    def __init__(self, parameters: JsonObject) -> None:
        self._root = parameters
        self._declared: dict[str, list[object]] = {}
        self._undeclared: list[object] = []
        for schema in self._branches([parameters]):
            self._undeclared.append(schema.get("additionalProperties"))
            if isinstance(properties := schema.get("properties"), Mapping):
                for key, declaration in properties.items():
                    self._declared.setdefault(key, []).append(declaration)
        self.names = self._declared.keys()

    @classmethod
    def of(cls, name: str, attempt: Attempt) -> "ParameterTypes":
        """An unlisted tool declares nothing."""
        return cls(attempt.tools[name].parameters if name in attempt.tools else {})

    def convert(self, key: str, text: str) -> Value:
        """Text that does not fit the schema stays a string."""
        schemas = list(self._branches(self._declared.get(key, self._undeclared)))
        types = {name for schema in schemas for name in _types(schema)}
        if types == {"string"} or any(text in _choices(schema) for schema in schemas):
            return text
        try:
            value = self.unpadded(literals.parse_text(text), schemas)
        except BrokenCall:
            return text
        if not types:
            return value if literals.is_json(text) else text
        if not types.issubset(TYPES):  # such as "float" or "dict"
            return text if isinstance(value, str) else value
        return value if _fits(value, types) else text

    def stays_text(self, key: str, beginning: str) -> bool:
        """Whether `convert` leaves every text that begins like this as it is."""
        types = {
            name for schema in self._branches(self._declared.get(key, self._undeclared)) for name in _types(schema)
        }
        if types == {"string"}:
            return True
        allowed = types if types and types.issubset(TYPES) else TYPES
        initials = "(" + "".join(_INITIALS.get(name, "") for name in allowed) + ("" if types else '"')
        start = beginning.strip()
        return not any(word.startswith(start) for word in literals.WORDS) and start[0] not in initials

    def unpadded(self, value: Value, schemas: Iterable[object]) -> Value:
        """With `07` as 7 where the schemas ask for a number and allow no string. Elsewhere that raises BrokenCall."""
        if isinstance(value, Number) and value != value.unpadded:
            types = {name for schema in self._branches(schemas) for name in _types(schema)}
            if "string" in types or types.isdisjoint(("integer", "number")):
                raise BrokenCall
            return value.unpadded
        if isinstance(value, list):
            items = [schema.get("items") for schema in self._branches(schemas)]
            return [self.unpadded(item, items) for item in value]
        if isinstance(value, dict):
            branches = list(self._branches(schemas))
            return {key: self.unpadded(item, (_member(it, key) for it in branches)) for key, item in value.items()}
        return value

    def _branches(self, schemas: Iterable[object]) -> Iterator[JsonObject]:
        """The schemas, and all that they refer to or combine."""
        pending, seen = list(schemas), set()
        while pending:
            schema = pending.pop()
            if isinstance(schema, Mapping) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                reference = schema.get("$ref")
                if isinstance(reference, str) and reference.startswith("#") and (to := follow(self._root, reference)):
                    pending.append(to[1])
                pending += [branch for key in ("anyOf", "oneOf", "allOf") for branch in _listed(schema.get(key))]


def _types(schema: JsonObject) -> list[str]:
    declared = schema.get("type")
    names = [declared] if isinstance(declared, str) else [name for name in _listed(declared) if isinstance(name, str)]
    names = names or [type_of(choice) for choice in _choices(schema)]
    return [*names, "null"] if names and schema.get("nullable") is True else names


def _member(schema: JsonObject, key: str) -> object:
    properties = schema.get("properties")
    is_declared = isinstance(properties, Mapping) and key in properties
    return schema["properties"][key] if is_declared else schema.get("additionalProperties")


def _choices(schema: JsonObject) -> list[object]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else []


def _fits(value: Value, types: set[str]) -> bool:
    """A string never does: it is written without quotes, so any quotes are part of it."""
    if isinstance(value, Number):
        return "number" in types or ("integer" in types and bool(_WHOLE.fullmatch(value.digits)))
    return not isinstance(value, str) and type_of(value) in types
