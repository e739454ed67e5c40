"""What cannot be enforced is refused by its place, or, in a tool that is not strict, left out alone."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from io_processing import Tool
from io_processing.formats import FAMILIES
from io_processing.grammar.constraints import MAX_CHARACTERS, MAX_NESTING, Unenforceable
from io_processing.grammar.demand import ALLOWANCES, Demand, Markup, build
from io_processing.json_schema import TYPES
from tests.io_processing.grammar.engine import allowed, json_grammar

DEVSTRAL = Markup([FAMILIES["devstral"].syntax])


def forced(parameters, *, strict=False, **options):
    return build(Demand(DEVSTRAL, [Tool("f", parameters=parameters, strict=strict)], must_call=True), **options)


def with_property(schema):
    return {"type": "object", "properties": {"a": schema, "b": {"type": "boolean"}}, "required": ["a", "b"]}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


# A schema, the place of its fault, and a value that must be allowed once that is left out.
FAULTY = [
    ({"type": "dict"}, "type", {"x": 1}),
    ({"type": "string", "enum": []}, "enum", "x"),
    ({"type": "integer", "enum": ["1", "2"]}, "enum", 7),
    ({"anyOf": [{"type": "boolean", "enum": ["True"]}, {"type": "null"}]}, "anyOf/0/enum", True),
    ({"type": "array", "items": {"type": "string"}, "enum": ["x"]}, "enum", ["y"]),
    ({"type": "integer", "minimum": "1", "maximum": 3}, "minimum", 0),
    ({"type": "integer", "minimum": 5, "maximum": 3}, "maximum", 4),
    ({"type": "integer", "multipleOf": 7}, "multipleOf", 1),
    ({"type": "string", "pattern": "(?<=a)b"}, "pattern", "x"),
    ({"type": "string", "pattern": "("}, "pattern", "x"),
    ({"type": "string", "pattern": r"\bword"}, "pattern", "x"),
    ({"type": "string", "pattern": "^(a{1000}){1000}$"}, "pattern", "x"),
    ({"type": "string", "pattern": "^a+b+$", "maxLength": 2}, "maxLength", "aabb"),
    ({"type": "string", "minLength": 3, "maxLength": 2}, "maxLength", "x"),
    ({"type": "array", "uniqueItems": True}, "uniqueItems", [1, 1]),
    ({"type": "array", "items": "string"}, "items", [1]),
    ({"type": "string", "not": {"const": "x"}}, "not", "x"),
    ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf", 1),
    ({"$ref": "#/$defs/missing"}, "$ref", 1),
    ({"$ref": "other.json#/$defs/a"}, "$ref", 1),
    ({"properties": {"x": {}}, "required": ["y"], "additionalProperties": False}, "required", {}),
    ({"properties": {"x/y": 5}}, "properties/x~1y", {"x/y": 1}),
    ({"type": "object", "minProperties": 2}, "minProperties", {"x": 1}),
    (nested(MAX_NESTING), "/".join(["items"] * (MAX_NESTING - 1)), [[]]),
]


@pytest.mark.parametrize(("schema", "place", "value"), FAULTY, ids=[place[:20] for _, place, _ in FAULTY])
def test_a_fault_is_refused_or_loosened_alone(schema, place, value):
    parameters, pointer = with_property(schema), f" at #/properties/a/{place}: "
    sent = copy.deepcopy(parameters)
    for refuses in (json_grammar, lambda schema: forced(schema, strict=True)):
        with pytest.raises(Unenforceable) as refusal:
            refuses(parameters)
        assert pointer in str(refusal.value.fault)

    grammar = forced(parameters)
    assert [pointer in str(fault) for fault in grammar.loosened] == [True]
    calls = [f"[TOOL_CALLS]f[ARGS]{json.dumps({'a': value, 'b': flag})}" for flag in (True, 1)]
    assert allowed(grammar.text, calls) == calls[:1]
    assert parameters == sent


@pytest.mark.parametrize(
    "parameters",
    [with_property({"$ref": "#"}), {"type": "string"}, with_property({"description": "x" * MAX_CHARACTERS})],
    ids=["endless", "no object", "too large"],
)
def test_a_schema_that_is_at_fault_as_a_whole(parameters):
    with pytest.raises(Unenforceable, match="'f'"):
        forced(parameters, strict=True)
    calls = ['[TOOL_CALLS]f[ARGS]{"x": 1}', '[TOOL_CALLS]g[ARGS]{"x": 1}']
    assert allowed(forced(parameters).text, calls) == calls[:1]


def test_harmless_oddities_loosen_nothing():
    odd = {"type": "number", "format": "float", "default": "none", "optional": True, "enum": None, "nullable": True}
    grammar = forced(with_property(odd))
    call = '[TOOL_CALLS]f[ARGS]{"a": null, "b": true}'
    assert (grammar.loosened, allowed(grammar.text, [call])) == ([], [call])


def test_a_loose_tool_gives_up_its_costly_constraints_step_by_step():
    properties = {"a": {"pattern": "^.{0,500}$"}, "b": {"maxLength": 10}, "c": {"maxLength": 9999}, "d": {"maximum": 3}}

    def loosened(allowance):
        return [fault.path[1:] for fault in forced({"properties": properties}, allowance=allowance).loosened]

    assert loosened(ALLOWANCES[0]) == [("a", "pattern"), ("c", "maxLength")]
    assert loosened(0) == [("a", "pattern"), ("b", "maxLength"), ("c", "maxLength")]
    assert loosened(None) == [()]


def test_each_tool_has_its_own_definitions():
    def tool(name, kind):
        return Tool(name, parameters={"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": kind}}})

    grammar = build(Demand(DEVSTRAL, [tool("f", "null"), tool("g", "integer")], must_call=True))
    calls = [f'[TOOL_CALLS]{name}[ARGS]{{"a": {value}}}' for name in "fg" for value in ("null", "1")]
    assert allowed(grammar.text, calls) == [calls[0], calls[3]]


KEYWORDS = """type enum const $ref allOf anyOf oneOf not properties patternProperties additionalProperties propertyNames
    required minProperties maxProperties items prefixItems uniqueItems minItems maxItems pattern format minLength
    maxLength minimum maximum exclusiveMinimum exclusiveMaximum multipleOf a""".split()  # noqa: SIM905
WORDS = st.sampled_from([*TYPES, "a", "date", "^a+$", "(", "#", "#/properties/a", "#/anyOf/-1", "\ud800"])
JUNK = st.recursive(
    WORDS | st.booleans() | st.none() | st.integers(-2, 9) | st.floats() | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=5),
)


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(KEYWORDS), JUNK, max_size=5))
def test_no_schema_gets_a_loose_tool_refused(schema):
    assert "root ::=" in forced(with_property(schema)).text
