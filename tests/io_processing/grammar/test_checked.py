"""With a check of the result behind it, a grammar enforces what it can of a schema and leaves the rest."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import Field, HttpUrl, TypeAdapter

from io_processing.grammar.constraints import Unenforceable
from io_processing.grammar.demand import ALLOWANCES, Demand, build
from io_processing.validation import json_breaches
from tests.io_processing.grammar.engine import allowed

TEXT = {"type": "string"}


def checked(schema, allowance=ALLOWANCES[0]):
    return build(
        Demand(response_format={"type": "json_schema", "json_schema": {"schema": schema}}, can_check=True), allowance
    )


def of(kind):
    return TypeAdapter(kind).json_schema()


# A schema, a value that fits, one that the grammar bars, and one that only the check finds.
SCHEMAS = {
    "url": (of(HttpUrl) | {"maxLength": 16}, "https://a.test", "a page", "https://a.test/long"),
    "set": (of(set[int]), [1, 2], ["a"], [1, 1]),
    "step": (of(Annotated[int, Field(multiple_of=5, ge=0)]), 10, -5, 7),
    "address": (TEXT | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+$"}, "a.b@c", "a b@c", "a..b@c"),
    "password": (TEXT | {"pattern": r"^(?=.*\d).*$", "minLength": 4}, "abc1", "a1", "abcd"),
    "word": (TEXT | {"pattern": r"\bcat\b"}, "a cat", "a dog", "cats"),
    "pair": (TEXT | {"pattern": r"^(a|b)-\1$"}, "a-a", "c-c", "a-b"),
    "letters": (TEXT | {"pattern": r"^\p{L}+$", "maxLength": 4}, "José", "Josefa", "J0"),
    "both ends": (TEXT | {"allOf": [{"pattern": "^a"}, {"pattern": "z$"}]}, "abz", "bz", "ab"),
    "not": (TEXT | {"not": {"const": "root"}}, "me", 1, "root"),
    "oneOf": ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5, "a", 1),
    "pairs": ({"properties": {"a": {}, "b": {}}, "dependentRequired": {"a": ["b"]}}, {"b": 1}, [], {"a": 1}),
}


@pytest.mark.parametrize(("schema", "fits", "barred", "found"), SCHEMAS.values(), ids=SCHEMAS)
def test_the_grammar_and_the_check_share_the_work(schema, fits, barred, found):
    grammar, texts = checked(schema), [json.dumps(value, ensure_ascii=False) for value in (fits, barred, found)]
    assert grammar.needs_check and not grammar.loosened
    assert allowed(grammar.text, texts) == [texts[0], texts[2]]
    assert not json_breaches(texts[0], schema, exact=True) and json_breaches(texts[2], schema, exact=True)


@pytest.mark.parametrize(
    ("schema", "fitting", "others"),
    [
        (
            of(Annotated[set[Literal["a", "b", "c"]], Field(min_length=1, max_length=2)]),
            [["b"], ["c", "a"]],
            [[], ["a", "a"], ["a", "b", "c"]],
        ),
        (TEXT | {"maxLength": 300}, ["a" * 300], ["a" * 301]),
        (TEXT | {"format": "uuid", "minLength": 1}, ["12345678-1234-1234-1234-123456789abc"], ["1"]),
    ],
)
def test_what_the_grammar_can_do_needs_no_check(schema, fitting, others):
    grammar, texts = checked(schema), list(map(json.dumps, fitting + others))
    assert not grammar.needs_check and allowed(grammar.text, texts) == texts[: len(fitting)]


def test_keys_are_counted_by_the_grammar_and_told_apart_by_the_check():
    schema = of(Annotated[dict[str, int], Field(min_length=2, max_length=2)])
    texts = ['{"a": 1, "b": 2}', '{"a": 1, "a": 2}', '{"a": 1}', '{"a": 1, "b": 2, "c": 3}']
    assert allowed(checked(schema).text, texts) == texts[:2] and json_breaches(texts[1], schema, exact=True)


def test_costly_constraints_are_left_to_the_check_at_the_second_try_but_for_a_format():
    schema = {"type": "array", "prefixItems": [TEXT | {"pattern": "^.{0,9}$"}, TEXT | {"format": "uri"}]}
    grammar, texts = checked(schema, ALLOWANCES[1]), ['["far too long", "a:b"]', '["a", "b"]']
    assert grammar.needs_check and allowed(grammar.text, texts) == texts[:1]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "dict"},
        {"$ref": "other.json"},
        {"$dynamicRef": "#a"},
        TEXT | {"pattern": "("},
        TEXT | {"format": "uuid", "maxLength": 5},
        {"type": "integer", "minimum": 5, "maximum": 3},
    ],
)
def test_what_neither_can_promise_is_refused(schema):
    with pytest.raises(Unenforceable):
        checked(schema)
