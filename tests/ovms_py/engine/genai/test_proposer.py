from dataclasses import replace

import pytest

from io_processing import Vocabulary
from io_processing.conversation import Conversation, Message, Tool
from io_processing.formats import FAMILIES, find_family
from io_processing.grammar.response_format import answer_schema
from io_processing.prompt.likely_values import likely_values
from io_processing.prompt.outline import Outlines, answer_outlines
from ovms_py.engine.genai.speculation.proposer import Proposer
from ovms_py.engine.protocol import Generate, Sampling

BYTES = Vocabulary.of_bytes(["<tool_call>", "</tool_call>"])


def tool(name, optional=(), **types):
    properties = {key: {"type": it} for key, it in types.items()}
    return Tool(name, parameters={"properties": properties, "required": [key for key in types if key not in optional]})


TOOLS = [tool("get_time", city="string", hour="integer", exact="boolean"), tool("get_tide", port="string")]


OPENING = '<tool_call>\n{"name": "get_time", "arguments": {"city": "'


class Reply:
    def __init__(self, prompt="", tools=(), max_tokens=1000, response_format=None, **sampling):
        outlines = Outlines(find_family("hermes3").syntax, BYTES).of(tools)
        outlines += answer_outlines(answer_schema(response_format), BYTES)
        values = likely_values(Conversation([Message("user", prompt)], tools), BYTES)
        task = Generate(BYTES.encode(prompt), max_tokens, 0, Sampling(**sampling))
        self._proposer, self._tokens = Proposer(replace(task, outlines=outlines, likely_values=values)), []

    def after(self, text, least_chance=0.52):
        """Each token is shown as it is written, as in a reply."""
        for token in BYTES.encode(text):
            self._proposer.propose(self._tokens, 32, least_chance)
            self._tokens.append(token)
        return BYTES.text(*(token for token, _ in self._proposer.propose(self._tokens, 32, least_chance)))


def test_a_call_is_proposed_up_to_each_choice():
    call = Reply(tools=TOOLS)
    assert call.after("") == '<tool_call>\n{"name": "get_ti'
    assert call.after("Now.") == ""
    assert call.after("<tool_call>") == '\n{"name": "get_ti'
    assert call.after('\n{"name": "get_tim') == 'e", "arguments": {"city": "'
    assert call.after('e", "arguments": {"city": "Osl') == ""
    assert call.after('o"') == ', "hour": '
    assert call.after(', "hour": 7,') == ' "exact": '
    assert call.after(' "exact": false}').startswith("}\n</tool_call>")
    assert call.after("}\n</tool_call>\n<tool_call>").startswith('\n{"name": "get_ti')


def test_a_choice_is_guessed_where_a_wrong_draft_costs_little():
    assert Reply(tools=TOOLS).after('<tool_call>\n{"name": "get_t', 0.3).startswith('ime", "arguments"')


def test_a_value_that_the_user_named_is_proposed_with_the_syntax_after_it():
    call = Reply("Is it 14 o'clock in Port Moresby, or in Lima?", TOOLS)
    assert call.after(OPENING) == ""
    assert call.after("Port More") == 'sby", "hour": '
    assert call.after('sby", "hour": 1') == '4, "exact": '


def test_a_draft_stops_before_an_optional_parameter():
    call = Reply("Time in Suva?", [tool("get_time", ["hour"], city="string", hour="integer")])
    assert call.after(OPENING + "Su") == 'va"'
    assert call.after('va"}').startswith("}\n</tool_call>")


def test_parameters_may_come_in_another_order():
    call = Reply(tools=[tool("go", whence="string", until="string")])
    assert call.after('<tool_call>\n{"name": "go", "arguments": {"until": "X", "whe') == 'nce": "'


def test_a_copy_is_trusted_as_far_as_it_has_matched():
    copy = Reply("the quick brown fox jumps over a lazy dog|")
    assert copy.after("quic") == ""
    assert copy.after("k b") == "ro"
    assert copy.after("rown").startswith(" fox")


def test_the_latest_of_two_sources_is_copied():
    assert Reply("version one, version two!|").after("version ").startswith("two")


def test_a_source_that_misleads_is_trusted_less():
    letters = "abcdefghijklmnopqrstuvwxyz|"
    assert Reply(letters).after("-uvwxy") == "z"
    assert Reply(letters).after("abcde1fghij2klmno3pqrst4-uvwxy") == ""


def test_a_draft_ends_before_an_end_token_and_before_the_last_token_allowed():
    text = "a text to be copied, and more|"
    assert Reply(text, stop_token_ids=BYTES.encode(",")).after("a text to be cop") == "ied"
    assert Reply(text, max_tokens=19).after("a text to be cop") == "ie"


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"properties": []},
        {"properties": {"a": True}},
        {"properties": {"a": {}}, "required": True},
        {"properties": {"a": {}}, "required": [{}, "b"]},
        {"type": "string"},
        {"properties": {"\ud800 <": {"type": []}, "": {"type": "array", "items": []}}},
    ],
    ids=ascii,
)
@pytest.mark.parametrize("family", FAMILIES.values(), ids=lambda family: family.name)
def test_any_schema_has_an_outline_that_names_the_tool(family, parameters):
    outlines = Outlines(family.syntax, BYTES).of([Tool("odd_tool", parameters=parameters)])
    assert {"odd_tool" in BYTES.text(*runs[0]) for runs in outlines} == {True}


PLACE = tool("", city="string", people="integer").parameters


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"name": "place", "strict": True, "schema": PLACE}},
        {"type": "json_schema", "json_schema": PLACE},
        {"type": "json_object", "schema": PLACE},
    ],
)
def test_an_answer_under_a_schema_is_proposed_in_the_layout_that_it_began_with(response_format):
    indented, on_one_line = (Reply(response_format=response_format) for _ in range(2))
    assert indented.after("{\n") == '  "city": "'
    assert indented.after('  "city": "Oslo",') == '\n  "people": '
    assert on_one_line.after('{"', least_chance=0.2) == 'city": "'
    assert on_one_line.after('city": "Oslo",', least_chance=0.2) == ' "people": '


@pytest.mark.parametrize("schema", [None, True, {"type": "object"}, {"type": "string"}, {"$ref": "#"}])
def test_an_answer_without_fixed_parts_has_no_outline(schema):
    assert answer_outlines(schema, BYTES) == []
