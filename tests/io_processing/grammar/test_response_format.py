import pytest

from io_processing.grammar.constraints import Unenforceable
from io_processing.grammar.demand import Demand, build
from tests.io_processing.grammar.engine import allowed

ANY_TEXT, NUMBER = {"type": "any_text"}, {"type": "json_schema", "json_schema": {"type": "integer"}}
TAG = {"type": "tag", "begin": "<n>", "content": NUMBER, "end": "</n>"}
EBNF = {"type": "grammar", "grammar": 'root ::= "root" word{1,2} # a "comment\nword ::= [a-c]'}
XML = {"type": "qwen_xml_parameter", "json_schema": {"properties": {"a": {"type": "integer"}}}}

# A format, texts that it must allow, and texts that it must not.
FORMATS = [
    ({"type": "json_object"}, ['{"a": [1]}'], ["[1]", "```json\n{}\n```"]),
    ({"type": "json_schema", "json_schema": {"name": "any object"}}, ["{}"], ["1"]),
    (NUMBER, ["1"], ["{}"]),
    ({"type": "const_string", "value": 'a"\n'}, ['a"\n'], ["a"]),
    ({"type": "regex", "pattern": r'(?<word>yes|no)"\n?'}, ['no"\n'], ['oh no"']),
    ({"type": "sequence", "elements": [EBNF, EBNF]}, ["rootarootbc"], ["roota", "rootarootd"]),
    ({"type": "or", "elements": [NUMBER, TAG]}, ["1", "<n>2</n>"], ["<n>x</n>"]),
    (TAG | {"content": ANY_TEXT}, ["<n>a < b</n>"], ["<n>a</n></n>", "<n>a"]),
    ({"type": "triggered_tags", "triggers": ["<n"], "tags": [TAG]}, ["", "a <n>1</n> b <n>2</n>"], ["a <n>x</n>"]),
    (
        {"type": "triggered_tags", "triggers": ["<n"], "tags": [TAG], "at_least_one": True, "stop_after_first": True},
        ["<n>1</n>"],
        ["a", "<n>1</n>a"],
    ),
    ({"type": "tags_with_separator", "tags": [TAG], "separator": ";"}, ["", "<n>1</n>;<n>2</n>"], ["<n>1</n>;"]),
    (XML, ["<parameter=a>\n1\n</parameter>"], ["<parameter=a>\nx\n</parameter>"]),
    ({"type": "structural_tag", "format": TAG}, ["<n>1</n>"], ["1"]),
    (
        {"type": "structural_tag", "triggers": ["<"], "structures": [{"begin": "<", "schema": {}, "end": ">"}]},
        ["a <[1]> b"],
        ["a <b>"],
    ),
]


@pytest.mark.parametrize(("format", "good", "bad"), FORMATS, ids=[format["type"] for format, *_ in FORMATS])
def test_formats(format, good, bad):
    assert allowed(build(Demand(response_format=format)).text, good + bad) == good


@pytest.mark.parametrize(
    ("format", "place"),
    [
        ({"type": "yaml"}, "response_format at #/type"),
        ({"type": "json_schema"}, "response_format at #/json_schema: it is missing"),
        ({"type": "json_schema", "json_schema": {"schema": "{}"}}, "response_format.json_schema.schema at #: "),
        ({"type": "json_schema", "json_schema": {"schema": False}}, "no value"),
        ({"type": "or", "elements": []}, "no text"),
        ({"type": "or", "elements": [NUMBER, 5]}, "#/elements/1: it must be an object"),
        (TAG | {"content": {"type": "regex", "pattern": "(a"}}, "#/content/pattern"),
        (TAG | {"content": NUMBER | {"json_schema": {"type": "int"}}}, "response_format.content.json_schema at #/type"),
        ({"type": "triggered_tags", "triggers": [""], "tags": []}, "#/triggers"),
        ({"type": "grammar", "grammar": 'start ::= "a"'}, "no rule named root"),
        ({"type": "grammar", "grammar": "root ::= c{0,1000}\nc ::= [^a]"}, "{0,1000}"),
    ],
)
def test_a_refusal_names_the_place(format, place):
    with pytest.raises(Unenforceable) as refusal:
        build(Demand(response_format=format))
    assert place in str(refusal.value.fault)
