import json
import socket
from typing import Annotated, Literal

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from io_processing import Tool, ToolCall
from io_processing.validation import Breach, breaches, json_breaches, level
from io_processing.validation.check import MOST_BREACHES, Check

TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


@pytest.fixture
def patient(monkeypatch):
    """So that no verdict depends on the machine's speed."""
    monkeypatch.setattr(level, "MOST_SECONDS", 60)


def found(schema, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return breaches(ToolCall("f", text), [Tool("other"), Tool("f", parameters=schema)])


def messages(schema, arguments):
    return [breach.message for breach in found(schema, arguments)]


def taking(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str
    friend: "Dog | None" = None


class Visit(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    slot: tuple[int, str] | None = None
    notes: dict[str, int] = {}


@pytest.mark.usefixtures("patient")
class TestVerdicts:
    def test_each_kind_of_breach(self):
        schema = taking(["city"], city=TEXT, unit={"enum": ["C", "F"]})
        assert found(schema, {"city": "Oslo", "unit": "C"}) == []
        assert found(schema, {"unit": "K", "type": "string"}) == [
            Breach("missing", '"city" is required but missing.'),
            Breach("invalid", '"unit" must be "C" or "F".'),
            Breach("undeclared", '"type" is unknown; use only "city" or "unit".'),
        ]
        assert breaches(ToolCall("g", "{}"), [Tool("f")]) == [
            Breach("unknown_tool", 'There is no tool named "g"; use only "f".')
        ]
        assert messages(schema, "[]") == ["The arguments must be an object."]
        assert messages(schema, '{"city"') == ["The arguments must be valid JSON."]

    @pytest.mark.parametrize(
        ("schema", "fits", "breaks", "demand"),
        [
            (WHOLE, 2.0, "2", "must be an integer"),
            ({"type": "number"}, 2, True, "must be a number"),
            ({"const": 1}, 1.0, True, "must be 1"),
            (TEXT, "", None, "must be a string, or be left out"),
            (TEXT | {"default": None}, None, 1, "must be a string"),
            ({"enum": ["a"], "default": "any"}, "any", "b", 'must be "a"'),
            ({"enum": ["a"], "type": "string", "nullable": True}, None, "b", 'must be "a"'),
            ({"allOf": [TEXT], "nullable": True}, None, 1, "must be a string"),
            ({"anyOf": [WHOLE, NULL]}, None, "1", "must be an integer or null"),
            ({"anyOf": [{"not": {}}, TEXT]}, "a", 1, "must be a string"),  # zod's optional
            ({"anyOf": [WHOLE | {"minimum": 1}, NULL]}, 1, 0, "must be at least 1"),
            ({"oneOf": [WHOLE, {"type": "number"}]}, 1, "1", "must be an integer or a number"),
            ({"minimum": 0, "exclusiveMinimum": True}, 0.1, 0, "must be above 0"),
            ({"maximum": 5, "exclusiveMaximum": False}, 5, 6, "must be at most 5"),
            ({"multipleOf": 0.01}, 0.07, 0.075, "must be a multiple of 0.01"),
            ({"pattern": r"^\d+\u00e9?$"}, "12", "a", r"must match the pattern ^\d+\u00e9?$"),
            ({"pattern": r"^\w+$"}, "José", "a b", r"must match the pattern ^\w+$"),
            ({"pattern": "^(?!a).$"}, "b", "a", "must match the pattern ^(?!a).$"),
            ({"pattern": "^(?!a).$"}, "b", "b\n", "must match the pattern ^(?!a).$"),
            ({"not": {"const": "root"}}, "me", "root", 'must not be {"const": "root"}'),
            ({"contains": TEXT}, [1, "a"], [1], 'must have at least 1 item(s) as described under "contains"'),
            # One odd or impossible keyword leaves the others in force.
            (TEXT | {"format": "date", "required": True, "minLength": None}, "soon", 1, "must be a string"),
            ({"type": "float", "maximum": 1}, 0.5, 2, "must be at most 1"),
            (WHOLE | {"enum": ["1", "2"]}, 3, "3", "must be an integer"),
            (WHOLE | {"enum": ["1", "2"]}, "1", 1.5, "must be an integer"),
            (TEXT | {"enum": []}, "a", 1, "must be a string"),
            (WHOLE | {"minimum": 0.2, "maximum": 0.8}, 5, "5", "must be an integer"),
            (WHOLE | {"minimum": 1, "maximum": 4, "multipleOf": 5}, 2, "2", "must be an integer"),
            (TEXT | {"minLength": 3, "maxLength": 2}, "a", 1, "must be a string"),
            ({"allOf": [TEXT, WHOLE], "maxLength": 1}, "a", "ab", "must have at most 1 character(s)"),
            (TEXT | {"pattern": "/^a$/i"}, "a", 1, "must be a string"),
            (TEXT | {"pattern": "("}, "a", 1, "must be a string"),
            (TEXT | {"$ref": "#/nowhere"}, "a", 1, "must be a string"),
            (TEXT | {"not": {"pattern": "("}}, "a", 1, "must be a string"),
            (TEXT | {"if": {"type": "odd"}, "then": False, "else": False}, "a", 1, "must be a string"),
        ],
    )
    def test_a_value(self, schema, fits, breaks, demand):
        assert found(taking(x=schema), {"x": fits}) == []
        assert found(taking(x=schema), {"x": breaks}) == [Breach("invalid", f'"x" {demand}.')]

    @pytest.mark.parametrize(
        ("arguments", "expected"),
        [
            ({"pet": {"kind": "dog", "name": "a", "friend": None}, "slot": [1, "a"], "notes": {"b": 1}}, []),
            ({"pet": {"kind": "cat", "lives": 10}}, ['"pet.lives" must be at most 9.']),
            ({"pet": {"kind": "dog", "lives": 1}}, ['"pet.name" is required but missing.']),
            ({"pet": {"kind": "eel"}}, ['"pet.kind" must be "cat" or "dog".']),
            (
                {"pet": {"kind": "dog", "name": "a", "friend": {"kind": "dog", "name": 1}}},
                ['"pet.friend.name" must be a string.'],
            ),
            ({"pet": 1, "slot": [1, 2]}, ['"pet" must be an object.', '"slot[1]" must be a string.']),
            ({"pet": {"kind": "cat", "lives": 1}, "notes": {"b": "c"}}, ['"notes.b" must be an integer.']),
        ],
    )
    def test_a_schema_from_pydantic(self, arguments, expected):
        assert messages(Visit.model_json_schema(), arguments) == expected

    @pytest.mark.parametrize(
        ("schema", "fits", "breaks", "message"),
        [
            ({"type": "array", "enum": ["a"], "items": TEXT}, ["a", "a"], ["b"], '"x[0]" must be "a".'),
            ({"items": [WHOLE], "additionalItems": TEXT}, [1, "a"], [1, 2], '"x[1]" must be a string.'),
            ({"uniqueItems": True}, [1, True], [1, 1.0], '"x[1]" must not repeat an earlier item.'),
            ({"propertyNames": {"enum": ["a"]}}, {"a": 1}, {"b": 1}, '"x.b" is a key that must be "a".'),
            ({"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, '"x.b" is required but missing.'),
            (taking(a=WHOLE), {"free": 1}, {"a": "1"}, '"x.a" must be an integer.'),
            (taking(a=False), {}, {"a": 1}, '"x.a" must be left out.'),
            (taking(a={}) | {"additionalProperties": False}, {"a": 1}, {"b": 1}, '"x.b" is unknown; use only "a".'),
            (taking(a={}) | {"unevaluatedProperties": False}, {"a": 1}, {"b": 1}, '"x.b" is unknown; use only "a".'),
            (
                {"allOf": [{"if": taking(a={"const": 1}), "then": {"required": ["b"]}}]},
                {"a": 2},
                {"a": 1},
                '"x.b" is required but missing.',
            ),
        ],
    )
    def test_members(self, schema, fits, breaks, message):
        assert messages(taking(x=schema), {"x": fits}) == []
        assert messages(taking(x=schema), {"x": breaks}) == [message]

    @pytest.mark.parametrize(
        "schema",
        [
            {},
            {"type": "object"},
            taking(a=TEXT) | {"additionalProperties": True},
            taking() | {"additionalProperties": {}},
            taking(a=TEXT) | {"patternProperties": {"^b": WHOLE}, "additionalProperties": False},
            taking(a=TEXT) | {"patternProperties": {"^(?=b)": WHOLE}},
            taking(a=TEXT) | {"$ref": "#/$defs/more", "$defs": {"more": taking(b=WHOLE)}},
            taking(a=TEXT) | {"$ref": "other.json"},
            taking(a=TEXT) | {"anyOf": [taking(c=WHOLE), taking(b=WHOLE)], "additionalProperties": False},
            taking(a=TEXT) | {"if": {}, "then": taking(b=WHOLE)},
            {"allOf": [taking(a=TEXT) | {"additionalProperties": False}, taking(b=WHOLE)]},
            {"anyOf": [taking(a=TEXT), {"type": "object"}]},
            taking(["b"], a=TEXT) | {"additionalProperties": False},
        ],
    )
    def test_an_argument_that_the_schema_leaves_room_for(self, schema):
        assert found(schema, {"b": 1}) == []

    @pytest.mark.parametrize(
        "schema",
        [
            Tool("f").parameters,
            {"type": "dict", "properties": {"a": TEXT}},
            taking(a=TEXT) | {"additionalProperties": False, "$schema": "http://json-schema.org/draft-07/schema#"},
            taking(a=TEXT) | {"patternProperties": {"^x": WHOLE}},
            {"$ref": "#/definitions/it", "definitions": {"it": taking(a=TEXT)}},
            {"anyOf": [taking(a=TEXT), taking(c=TEXT), NULL]},
        ],
    )
    def test_an_undeclared_argument(self, schema):
        assert [breach.kind for breach in found(schema, {"b": 1})] == ["undeclared"]
        assert json_breaches('{"b": 1}', {"properties": {"a": TEXT}}) == []

    def test_only_what_can_be_given_is_required(self):
        assert messages(taking(["a", "slip", "never"], a=TEXT, never=False), {}) == ['"a" is required but missing.']
        either = taking(a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}, taking(["b"], c=TEXT)]}
        assert messages(either, {"b": ""}) == []
        assert messages(either, {}) == ['"a" is required but missing.']
        assert messages(taking(["a"], a=TEXT | {"default": None}), {"a": None}) == ['"a" must be a string.']

    def test_messages_are_few_and_short(self):
        names = [f"{index}\ud800" * 50 for index in range(100)]
        all_ = found(taking(x={"enum": names}, **dict.fromkeys(names, TEXT)), {"x": 1} | {f"-{it}": 1 for it in names})
        assert len(all_) == MOST_BREACHES
        assert max(len(breach.message.encode()) for breach in all_) < 600

    def test_no_reference_is_fetched(self, tmp_path, monkeypatch):
        lookups = []
        monkeypatch.setattr(socket, "getaddrinfo", lambda *address: lookups.append(address) or [])
        (tmp_path / "text.json").write_text(json.dumps(TEXT))
        schema = taking(a={"$ref": (tmp_path / "text.json").as_uri()}, b={"$ref": "http://schemas.invalid/a"}, c=TEXT)
        assert messages(schema, {"a": 1, "b": 1, "c": 1}) == ['"c" must be a string.']
        assert not lookups

    @pytest.mark.parametrize(
        ("schema", "value"),
        [
            ({"multipleOf": 0.3, "type": "integer"}, "1e999999"),
            ({"multipleOf": 7}, "1" * 5000),
            ({"$ref": "#/properties/x"}, "1"),
            ({"anyOf": [{"$ref": "#/properties/x"}]}, "1"),
            ({"items": {"$ref": "#/properties/x"}}, "[" * 99 + "]" * 99),
            ({"uniqueItems": True}, json.dumps([{"a": index} for index in range(3000)])),
            ({"patternProperties": {"^(a+)+$": False}}, json.dumps({"a" * 99 + "!": 1})),
            ({"not": {"pattern": "^(a+)+$"}}, json.dumps("a" * 99 + "!")),
            ({"enum": ["a" * 99 + "!"], "pattern": "^(a+)+$"}, json.dumps("a" * 99 + "!")),
            ({"pattern": "((a{1000}){1000}){1000}"}, '"b"'),
            ({"pattern": "(?=a)((a{1000}){1000}){1000}"}, '"b"'),
            ({"pattern": "^(?=a)(a|aa)+$"}, json.dumps("a" * 99 + "!")),
            ({"pattern": "a"}, r'"\ud800"'),
        ],
        ids=range(13),
    )
    def test_a_hard_argument_does_not_hide_the_next(self, schema, value):
        assert messages(taking(x=schema, y=TEXT), f'{{"x": {value}, "y": 1}}') == ['"y" must be a string.']


def test_a_check_that_would_never_end_is_given_up():
    steps = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": TEXT}
    assert found(taking(x={"$ref": "#/$defs/0"}) | {"$defs": steps}, {"x": 1}) == []
    assert found(taking(x=TEXT), '{"x": ' + "[" * 100_000) == []


KEYS = st.sampled_from("ab")
SCALARS = st.sampled_from([None, True, False, 0, 1, 2.5, -1, "", "a", "b", "#", "string", "object"])
VALUES = st.recursive(SCALARS, lambda it: st.lists(it, max_size=3) | st.dictionaries(KEYS, it), max_leaves=5)


def schemas_around(inner):
    keywords = {
        **dict.fromkeys(["not", "if", "then", "else", "items", "contains", "additionalProperties"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], st.lists(inner, min_size=1, max_size=2)),
        **dict.fromkeys(["properties", "patternProperties", "dependentSchemas"], st.dictionaries(KEYS, inner)),
        **dict.fromkeys(["minimum", "exclusiveMaximum", "minLength", "maxItems", "multipleOf"], st.integers(1, 2)),
        "type": st.sampled_from(["object", "array", "string", "integer", ["number", "null"]]),
        "required": st.lists(KEYS, unique=True),
        "enum": st.lists(VALUES, max_size=2),
        "default": SCALARS,
        "pattern": KEYS,
        "uniqueItems": st.booleans(),
    }
    pairs = st.one_of(*(st.tuples(st.just(keyword), values) for keyword, values in keywords.items()))
    return st.lists(pairs, max_size=4).map(dict)


SCHEMAS = st.recursive(st.booleans(), schemas_around, max_leaves=8)
ODD_KEYWORDS = st.sampled_from([*level._FURTHER, *level.LIMITS, "$ref", "type", "enum", "items", "properties", "anyOf"])
JUNK = st.recursive(SCALARS, lambda it: st.lists(it, max_size=2) | st.dictionaries(ODD_KEYWORDS | KEYS, it, max_size=4))


@settings(max_examples=100, deadline=None)
@given(SCHEMAS, JUNK, st.lists(VALUES, min_size=5, max_size=5))
def test_what_is_valid_by_the_letter_is_no_breach_and_junk_breaks_nothing(schema, junk, values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(level, "MOST_SECONDS", 60)
        for value in values:
            assert not (list(Check(schema).document(value)) and Draft202012Validator(schema).is_valid(value))
            list(Check(taking(a=junk)).arguments({"a": value}))


@settings(max_examples=100, deadline=None)
@given(SCHEMAS, st.lists(VALUES, min_size=5, max_size=5))
def test_an_exact_check_agrees_with_jsonschema(schema, values):
    assume('"enum": []' not in json.dumps(schema))  # which is read as malformed
    for value in values:
        assert (not json_breaches(json.dumps(value), schema, exact=True)) == Draft202012Validator(schema).is_valid(
            value
        )


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"pattern": "^(?=a)(a|aa)+$"}, json.dumps("a" * 99 + "!")),
        ({"not": {"pattern": "("}}, '"a"'),
        ({"items": {"$ref": "other.json"}}, "[1]"),
        ({"multipleOf": 7}, "1" * 5000),
        ({"uniqueItems": True}, '[{"a": 1}, {"a": 1.0}]'),
    ],
    ids=range(5),
)
def test_an_exact_check_lets_nothing_pass_unjudged(schema, text):
    assert json_breaches(text, schema, exact=True)


@pytest.mark.parametrize(
    ("schema", "fitting", "breaking"),
    [
        ({"prefixItems": [{}], "unevaluatedItems": {"not": {"const": 0}}}, [0, 1], [1, 0]),
        ({"contains": {"const": 1}, "unevaluatedItems": False}, [1, 1], [1, 2]),
        ({"contains": {"const": 1}, "minContains": 2.0}, [1, 1], [1, 2]),
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": {"not": {"const": 0}}}, {"a": 0}, {"b": 0}),
        ({"if": {"properties": {"a": {"const": 1}}}, "unevaluatedProperties": False}, {"a": 1}, {"a": 2}),
    ],
)
def test_an_exact_check_judges_what_other_keywords_leave(schema, fitting, breaking):
    assert not json_breaches(json.dumps(fitting), schema, exact=True)
    assert json_breaches(json.dumps(breaking), schema, exact=True)
