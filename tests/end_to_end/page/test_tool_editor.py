"""The faults that the tool editor names, in Chromium."""

import json

import pytest
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

STATES = """(texts) => texts.map((text) => {
    const editor = Object.assign(document.getElementById("tools"), { value: text });
    editor.dispatchEvent(new Event("input"));
    return editor.ariaInvalid === "true" ? document.getElementById("tools-state").textContent : null;
})"""
VALUES = [None, True, 0, -1, 2, 1.5, 10**20, "string", "(", [], ["string"], ["null"] * 2, [{}], {}, {"a": 1}, {"a": {}}]


def faults(tab, schemas):
    """What the editor says of each, as the schema of a parameter, or None."""
    tools = [{"name": "f", "parameters": {"properties": {"a": schema}}} for schema in schemas]
    return tab.page.evaluate(STATES, [json.dumps(tool) for tool in tools])


def is_valid(schema):
    drafts = (Draft4Validator, Draft7Validator, Draft202012Validator)
    (keyword,) = schema
    # A draft takes anything under a keyword that it does not know.
    knowing = [draft for draft in drafts if draft is drafts[-1] or keyword in draft.META_SCHEMA["properties"]]
    return any(draft(draft.META_SCHEMA, format_checker=draft.FORMAT_CHECKER).is_valid(schema) for draft in knowing)


def test_the_editor_agrees_with_the_metaschemas(tab):
    annotations = {"title", "description", "default", "examples", "deprecated", "$defs", "minContains", "then"}
    keywords = Draft202012Validator.VALIDATORS.keys() - {"$ref", "$dynamicRef"} | annotations
    schemas = [{keyword: value} for keyword in sorted(keywords) for value in VALUES]
    differing = [
        schema
        for schema, fault in zip(schemas, faults(tab, schemas), strict=True)
        if (fault is None) != is_valid(schema) and "unknown key" not in (fault or "")
    ]
    # Nothing can fit the first. The others are valid in draft 4, beside their bounds.
    assert differing == [{"enum": []}, {"exclusiveMaximum": True}, {"exclusiveMinimum": True}]


def test_a_valid_schema_has_no_fault_whatever_its_names(tab):
    names = ("constructor", "__proto__", "toString", "hasOwnProperty", "rawJSON", "type", "required")
    properties = {name: {"type": "string"} for name in names}
    schemas = [
        {"properties": properties, "required": names, "$defs": properties, "default": {"constructor": 1}},
        {"$defs": {"constructor": {"$anchor": "c"}}, "anyOf": [{"$ref": "#/properties/a/$defs/constructor"}]},
        {"$defs": {"a/b": {"$anchor": "b"}}, "oneOf": [{"$ref": "#/properties/a/$defs/a~1b"}, {"$ref": "#b"}]},
        {"type": ["array", "null"], "items": {"$ref": "#"}, "enum": [[{"type": "str"}]], "x-order": 1},
        {"properties": {"b": {}}, "oneOf": [{"properties": {"c": {}}, "required": ["b"]}], "required": ["c"]},
        *({"pattern": pattern} for pattern in (r"(?i)^(?P<x>a++)(?P=x)\Z", r"^[\w-.]+\-\p{L}$", r"\++")),
    ]
    assert faults(tab, schemas) == [None] * len(schemas)


def test_the_editor_names_a_fault(tab):
    editor, state = tab.page.get_by_label("Tools as JSON"), tab.page.locator("#tools-state")
    city = {"city": {"type": "string"}}
    schemas = {
        'properties.a has the type "str"': {"type": "str"},
        "#/$defs/A, which does not exist": {"$ref": "#/$defs/A"},
        "#/constructor, which does not exist": {"$ref": "#/constructor"},
        "city.json, which is not in this schema": {"$ref": "city.json"},
        'a.properties.constructor has the type "text"': {"properties": {"constructor": {"type": "text"}}},
        'a has the unknown key "constructor"': {"constructor": 1},
        'requires "constructor", which is not among': {"properties": city, "required": ["constructor"]},
        'a.required must be a list of different names, beside "properties"': {"required": True},
        "a.anyOf[1].minimum must be a number": {"anyOf": [{}, {"minimum": "1"}]},
        "a.minItems is above its maxItems": {"minItems": 2, "maxItems": 1},
        "a.enum has the type integer": {"type": "integer", "enum": ["1", "2"]},
    }
    for words, fault in zip(schemas, faults(tab, schemas.values()), strict=True):
        assert words in (fault or "")
    for tools, fault in [
        ([{"name": "f"}, {"function": {"name": "f"}}], "More than one tool is named f"),
        ({"name": ""}, "Tool 1 has an empty name"),
        ({"name": "f", "paramters": {}}, 'the unknown key "paramters"'),
        ({"name": "f", "description": ["a"]}, "the description must be a string"),
        ({"function": {"name": "f"}, "parameters": {}}, '"parameters" belongs inside "function"'),
        ({"name": "f", "properties": city}, '"properties" belongs inside "parameters"'),
        ({"name": "f", "parameters": city}, 'belongs inside "properties"'),
        ({"name": "f", "parameters": {"type": "string"}}, 'parameters.type must be "object"'),
    ]:
        editor.fill(json.dumps(tools))
        expect(state).to_contain_text(fault)
        expect(editor).to_have_attribute("aria-invalid", "true")
    editor.fill(json.dumps({"tools": [{"name": "f", "inputSchema": {"properties": city}, "annotations": {}}]}))
    expect(state).to_have_text("1 tool: f")


def test_an_example_leaves_the_users_text_alone(tab, model):
    editor, state = tab.page.get_by_label("Tools as JSON"), tab.page.locator("#tools-state")
    own = '{"name":"get_weather",  "description":"]\\",", "parameters":{"maximum": 12345678901234567891}}'
    for text in (own, f"[{own}]", f'{{"stop": [], "tools": [{own}], "n": [1]}}'):
        editor.fill(text)
        tab.button("get_weather").click()
        expect(editor).to_have_value(text)
        for name, names in [
            ("calculate_tip", "2 tools: get_weather, calculate_tip"),
            ("create_event", "3 tools: get_weather, calculate_tip, create_event"),
            ("calculate_tip", "2 tools: get_weather, create_event"),
            ("create_event", "1 tool: get_weather"),
        ]:
            tab.button(name).dispatch_event("click")
            expect(state).to_have_text(names)
            assert own in editor.input_value()
    tab.say(model.cue("greeting"))
    assert tab.bodies[0]["tools"][0]["function"]["parameters"] == {"maximum": 12345678901234567891}
