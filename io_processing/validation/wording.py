"""What is wrong with a value, in one short sentence that a small model can act on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from io_processing.json_schema import Path

Kind = Literal["unknown_tool", "missing", "undeclared", "invalid"]

_LONGEST_WORD, _LONGEST_LIST = 80, 300
_ARTICLES = {"null": "", "object": "an ", "array": "an ", "integer": "an "}

LIMITS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be above {}",
    "exclusiveMaximum": "must be below {}",
    "minLength": "must have at least {} character(s)",
    "maxLength": "must have at most {} character(s)",
    "minItems": "must have at least {} item(s)",
    "maxItems": "must have at most {} item(s)",
    "minProperties": "must have at least {} key(s)",
    "maxProperties": "must have at most {} key(s)",
}


@dataclass(frozen=True)
class Breach:
    kind: Kind
    message: str


@dataclass(frozen=True)
class Fault:
    where: Path  # in the value
    demand: str
    kind: Kind = "invalid"
    allowed: tuple[str, ...] = ()  # in words, if the value is of another type or not among those listed
    is_tag: bool = False  # only one value is allowed, which is how the branches of a union are told apart

    def breach(self, whole: str) -> Breach:
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.where)
        return Breach(self.kind, f"{quoted(name.removeprefix('.')) if self.where else whole} {self.demand}.")


def unknown_tool(name: str, names: Iterable[str]) -> Breach:
    known = _one_of(map(quoted, names))
    return Breach("unknown_tool", f"There is no tool named {quoted(name)}{known and f'; use only {known}'}.")


def unknown_key(where: Path, names: Iterable[str]) -> Fault:
    known = _one_of(map(quoted, names))
    return Fault(where, f"is unknown; {f'use only {known}' if known else 'leave it out'}", "undeclared")


def missing(where: Path) -> Fault:
    return Fault(where, "is required but missing", "missing")


def must_be(where: Path, allowed: Iterable[str], *, is_tag: bool = False) -> Fault:
    words = tuple(dict.fromkeys(allowed))
    return Fault(where, f"must be {_one_of(words)}", allowed=words, is_tag=is_tag)


def must_match(where: Path, pattern: str) -> Fault:
    return Fault(where, f"must match the pattern {_cut(pattern, _LONGEST_LIST)}")


def with_article(type_name: str) -> str:
    return _ARTICLES.get(type_name, "a ") + type_name


def quoted(value: object) -> str:
    return _cut(json.dumps(value, ensure_ascii=False), _LONGEST_WORD)


def _cut(text: str, most: int) -> str:
    text = text[: most + 1].encode(errors="backslashreplace").decode()  # no tokenizer takes half a surrogate pair
    return text if len(text) <= most else text[:most] + "..."


def _one_of(words: Iterable[str]) -> str:
    shown = list[str]()
    for word in words:
        if len(", ".join(shown)) > _LONGEST_LIST:
            shown.append("another that is listed")
            break
        shown.append(word)
    return " or ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
