"""A schema's grammar allows what it should, and whatever it allows is valid."""

import json

import jsonschema
import pytest

from io_processing.grammar.patterns import FORMATS
from tests.io_processing.grammar.engine import allowed, json_grammar, samples

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def pet(kind, **properties):
    return record(["kind"], kind={"const": kind}, **properties)


TREE = record(["name"], name={"enum": ["a", "b"]}, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 2})

# A schema, values that must be allowed, and values that must not.
CASES = {
    "anything": ({}, [None, True, -1.5e-7, 'é\n"\\😀', [[], {}], {"a": [1, {"b": None}]}], []),
    "types": ({"type": ["integer", "null"]}, [0, -12, 2**128, None], [1.5, "1", True]),
    "integer range": ({"type": "integer", "minimum": -15, "maximum": 1203}, [-15, 0, 99, 1000, 1203], [-16, 1204]),
    "open range": ({"type": "integer", "exclusiveMinimum": 17.5}, [18, 99, 100, 10**20], [17, 0, -18]),
    "decimals": ({"minimum": -0.25, "exclusiveMaximum": 10.5}, [-0.25, 0, 10, 10.49, 1e-05], [-0.251, 10.5, 11]),
    "above zero": ({"type": "number", "exclusiveMinimum": 0}, [0.001, 3, 1e21, 1e-09], [0, 0.0, -1]),
    "narrow": ({"type": "number", "minimum": 0.105, "maximum": 0.2}, [0.105, 0.11, 0.2], [0.1, 0.104, 0.21, 0]),
    "vast": ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1e308}, [-5.5, 10**30], ["1"]),
    "multiples": ({"type": "integer", "multipleOf": 15, "minimum": 1, "maximum": 60}, [15, 60], [0, 20]),
    "lengths": ({"type": "string", "minLength": 2, "maxLength": 4}, ["é\n", "abcd", "😀😀"], ["a", "abcde"]),
    "long": ({"minLength": 33, "maxLength": 140}, ["x" * 33, "word " * 28], ["x" * 32, "word " * 28 + "x"]),
    "empty string": ({"type": "string", "maxLength": 0}, [""], ["a"]),
    "pattern": ({"pattern": r"^(\d{2,3}|none)-[a-f^\]]+$"}, ["12-a^]", "none-f"], ["1-a", "12-", "12-ag"]),
    "unanchored": ({"type": "string", "pattern": r"^https?://|[,}]$"}, ["http://a b", "a,"], ["a, ", " http://"]),
    "escapes in a pattern": ({"pattern": r'^["\\\n][^\sé]éa[à-ÿ]$'}, ['"中éaü', "\n\\éaà"], ['"ééaü', '" éaü']),
    "caret in a class": ({"pattern": r"^[\^_][\x7fa]-[+\-/]$"}, ["^a--", "_\x7f-/"], ["aa--", "^a-,"]),
    "empty repeats": ({"pattern": "^(a*|b?)*c$"}, ["c", "abbac"], ["a"]),
    "pattern and length": ({"pattern": "^x[a-c]+$", "maxLength": 3}, ["xa", "xbc"], ["x", "xabc"]),
    "date": ({"format": "date"}, ["2024-02-29", "2000-02-29", "1999-12-31"], ["2023-02-29", "2024-04-31"]),
    "unknown format": ({"type": "number", "format": "float"}, [1.5], ["1.5"]),
    "enum": (
        {"enum": ["caféa中a", 'a"\\', "\x01b", 1.5, None, [1, {"a": 2}]]},
        ["caféa中a", "\x01b", [1, {"a": 2}]],
        ["a"],
    ),
    "enum and type": ({"type": "integer", "enum": [1, True, "2", 30], "maximum": 9}, [1], [True, "2", 30]),
    "optional": (record(["b"], a=INTEGER, b=INTEGER, c=False), [{"b": 1}, {"a": 1, "b": 2}], [{}, {"b": 1, "c": 1}]),
    "all optional": (record(a=INTEGER, b=STRING), [{}, {"a": 1}, {"b": ""}], [{"a": ""}]),
    "further keys": (
        record(ab=INTEGER) | {"additionalProperties": {"type": "boolean"}},
        [{"ab": 1, "a": True, "abc": False}, {"z": True}],
        [{"ab": True}, {"z": 1}],
    ),
    "map": (
        {"additionalProperties": INTEGER, "propertyNames": {"enum": ["x", "y"]}, "minProperties": 1},
        [{"y": 1, "x": 2}],
        [{}, {"z": 1}, {"x": ""}],
    ),
    "key pattern": ({"patternProperties": {"^n[0-9]$": INTEGER}, "maxProperties": 1}, [{"n1": 1}], [{"n1": ""}]),
    "required only": ({"type": "object", "required": ["a"]}, [{"a": [1]}], [{}]),
    "items": ({"items": {"const": 1}, "minItems": 3, "maxItems": 21}, [[1] * 3, [1] * 21], [[1] * 2, [1] * 22]),
    "tuple": ({"prefixItems": [INTEGER, STRING], "items": False, "minItems": 1}, [[1], [1, ""]], [[], [1, "", 1]]),
    "recursion": (
        TREE,
        [{"name": "a", "children": [{"name": "b", "children": []}]}],
        [{"name": "a", "children": [{}]}],
    ),
    "dead end": (record(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": record(["a"], a={"$ref": "#/$defs/a"})}}, [{}], []),
    "reference with siblings": (
        {"$ref": "#/definitions/a~1b%20c", "maximum": 3, "definitions": {"a/b c": {"type": "integer", "minimum": 2}}},
        [2, 3],
        [1, 4, 2.5],
    ),
    "allOf": (
        {"allOf": [record(["a"], a=INTEGER), record(["b"], a={"minimum": 5}, b=INTEGER)]},
        [{"a": 5, "b": 1}],
        [],
    ),
    "anyOf with siblings": (
        record(a=INTEGER, b=INTEGER) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}, STRING]},
        [{"a": 1}, {"b": 1}],
        [{}, ""],
    ),
    "oneOf": ({"oneOf": [pet("cat", lives=INTEGER), pet("dog"), STRING]}, [{"kind": "dog"}, ""], [{"kind": "eel"}]),
    "oneOf by an optional key": (
        {"oneOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"})]},
        [{"kind": "cat"}],
        [{}],
    ),
    "oneOf by keys": ({"oneOf": [record(["a"], a=INTEGER), record(["b"], b=INTEGER)]}, [{"b": 1}], [{"a": 1, "b": 1}]),
}


@pytest.mark.parametrize("name", CASES)
def test_allows_exactly_the_valid_values(name):
    schema, valid, invalid = CASES[name]
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    assert list(filter(validator.is_valid, valid + invalid)) == valid
    grammar = json_grammar(schema)
    texts = [json.dumps(value, ensure_ascii=False) for value in valid + invalid]
    assert allowed(grammar, texts) == texts[: len(valid)]
    written = samples(grammar, 4)
    assert written
    for text in written:
        validator.validate(json.loads(text))


EXAMPLES = {
    "date": "2031-07-04",
    "time": "23:59:00.25+02:00",
    "date-time": "2031-07-04T08:00:00Z",
    "duration": "P1DT2H30M",
    "email": "first.last+tag@mail.example.org",
    "hostname": "a-b.example.org",
    "ipv4": "192.0.2.255",
    "ipv6": "2001:db8::8a2e:370",
    "uri": "https://example.org/a%20b?c=d#e",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    texts = [json.dumps(text) for text in (EXAMPLES[name], EXAMPLES[name] + " ", "")]
    assert allowed(json_grammar({"type": "string", "format": name}), texts) == texts[:1]


def test_the_keywords_of_draft_4():
    pair = {"items": [{"minimum": 1, "exclusiveMinimum": True}], "additionalItems": {"type": "null"}}
    assert allowed(json_grammar(pair), ["[1.5, null]", "[1]", "[2, 2]"]) == ["[1.5, null]"]


def test_any_usual_layout_is_allowed_but_no_endless_whitespace():
    value = {"a": [1, {"b": {}}]}
    layouts = [json.dumps(value, indent=indent) for indent in (None, 2, 8, "\t")] + ['{"a":[1,{"b":{}}]}']
    loops = ["{" + blank * 40 + '"a": 1}' for blank in " \n\t"] + ['{"a": 1} ', "{\n" + " " * 40 + '"a": 1}']
    assert allowed(json_grammar({"type": "object"}), layouts + loops) == layouts


def test_half_a_surrogate_pair_is_kept_out():
    assert allowed(json_grammar(STRING), [r'"\ud83d\ude00\u00e9\/"', r'"\ud83d"']) == [r'"\ud83d\ude00\u00e9\/"']


def test_a_response_keeps_the_order_of_its_schema():
    texts = ['{"reason": "", "answer": 1}', '{"answer": 1, "reason": ""}']
    assert allowed(json_grammar(record(reason=STRING, answer=INTEGER)), texts) == texts[:1]
