import pytest

from io_processing import Tool
from tests.io_processing.output.replies import Model, Reply, spelled

DEFINITIONS = {
    "Count": {"type": "integer"},
    "a/b c": {"type": "string"},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "boolean"}]},
}


def qwen(body):
    return f"⟦<tool_call>⟧\n<function=get_weather>\n{body}\n</function>\n⟦</tool_call>⟧"


def typed(parameters, text):
    reply = Model("qwen3coder").reply(
        qwen(f"<parameter=a>\n{text}\n</parameter>"), tools=[Tool("get_weather", "", parameters)]
    )
    return reply.calls[0][1].removeprefix('{"a": ').removesuffix("}")


@pytest.mark.parametrize(
    ("schema", "text", "sent"),
    [
        ({"$ref": "#/$defs/Count"}, "7", "7"),
        ({"$ref": "#/$defs/a~1b%20c"}, "7", '"7"'),
        ({"$ref": "#/$defs/Loop"}, "True", "true"),
        ({"$ref": "#/$defs/Loop/anyOf/1"}, "7", '"7"'),
        ({"$ref": "#/$defs/Missing"}, "7", "7"),
        ({"allOf": [{"$ref": "#/$defs/a~1b%20c"}]}, "null", '"null"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12.50", '"12.50"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, '"quoted"', '"\\"quoted\\""'),
        ({"oneOf": [{"type": "array"}, {"type": "string"}]}, "['x', 1.10]", '["x", 1.10]'),
        ({"type": "string", "nullable": True}, "null", "null"),
        ({"type": "number"}, " 12.50 ", "12.50"),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "integer"}, "3.5", '"3.5"'),
        ({"type": "integer"}, "true", '"true"'),
        ({"type": "object"}, "{} and more", '"{} and more"'),
        ({"enum": [1, 2]}, "2", "2"),
        ({"enum": ["1", "2"]}, "3", '"3"'),
        ({"enum": ["None", None]}, "None", '"None"'),
        ({"const": "7"}, "7", '"7"'),
        ({"type": "dict"}, "{'b': 1}", '{"b": 1}'),
        ({}, "[1]", "[1]"),
        ({}, "True", '"True"'),
        (True, "1", "1"),
        ({"type": [{}], "anyOf": 3, "enum": None, "$ref": 1}, "1", "1"),
    ],
)
def test_a_value_takes_its_type_from_the_schema(schema, text, sent):
    assert typed({"properties": {"a": schema}, "$defs": DEFINITIONS}, text) == sent


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/Input", "$defs": {"Input": {"properties": {"a": {"type": "string"}}}}},
        {"additionalProperties": {"type": "string"}},
    ],
)
def test_a_parameter_may_be_declared_indirectly(parameters):
    assert typed(parameters, "7") == '"7"'


@pytest.mark.parametrize(
    "body",
    [
        "<parameter=\"city\">\nOslo\n</parameter>\n<parameter='days'>\n3\n</parameter>",
        '<parameter name="city">Oslo</parameter><parameter = days >3</parameter>',
        "<parameter=city>\nOslo\n<parameter=days>\n3",
        "<parameter=city>\nOslo\n</city>\n<parameter=days>\n3\n</paramter>",
    ],
)
def test_drift_with_one_reading_is_recovered(body):
    reply = Model("qwen3coder").reply(qwen(body) + qwen(body))
    assert reply == Reply(calls=[("get_weather", '{"city": "Oslo", "days": 3}')] * 2)


def test_a_missing_end_of_function_is_forgiven():
    output = "⟦<tool_call>⟧<function=get_weather><parameter=city>Oslo</parameter>⟦</tool_call>⟧"
    assert Model("qwen3coder").reply(output).values == [("get_weather", {"city": "Oslo"})]


@pytest.mark.parametrize(
    "value",
    ["End with </parameter> and </function>.", "Write <parameter=days> next", "⟦</tool_call>⟧⟦<tool_call>⟧", "\n\n"],
)
def test_a_value_may_quote_the_tags(value):
    reply = Model("qwen3coder").reply(qwen(f"<parameter=city>\n{value}\n</parameter>"))
    assert reply.values == [("get_weather", {"city": spelled(value)})]


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("qwen3coder", qwen("<parameter=city>\nOslo\n</parameter> and\n<parameter=days>\n3\n</parameter>")),
        ("qwen3coder", qwen("<parameter=city>Oslo</parameter>, <parameter=days>3</parameter>")),
        ("qwen3coder", qwen('<parameter type="string" name="city">Oslo</parameter>')),
        ("qwen3coder", qwen('<parameter name="city" type="string">Oslo</parameter>')),
        ("qwen3coder", qwen("Oslo")),
        ("qwen3coder", "#include <functional>, <function=f"),
        ("glm45", "Calls go in ⟦<tool_call>⟧ tags"),
        ("glm45", "⟦<tool_call>⟧f⟦<arg_key>⟧a⟦</arg_key>⟧⟦<arg_value>⟧Oslo\n⟦</tool_call>⟧"),
        ("minicpm5", '⟦<function⟧ name="f">⟦<param⟧ name="a"><![CDATA[Oslo⟦</param>⟧⟦</function>⟧'),
    ],
)
def test_drift_without_one_reading_is_content(family, output):
    assert Model(family).reply(output) == Reply(content=spelled(output))
