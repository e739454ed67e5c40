import pytest

from io_processing import Vocabulary
from io_processing.conversation import Conversation, Message, Tool
from io_processing.formats import FAMILIES, find_family
from io_processing.prompt.likely_values import likely_values
from io_processing.prompt.outline import Outlines
from ovms_py.engine.genai.speculation.proposer import Proposer

BYTES = Vocabulary.of_bytes(["<tool_call>", "</tool_call>"])


def tool(name, optional=(), **types):
    properties = {key: {"type": it} for key, it in types.items()}
    return Tool(name, parameters={"properties": properties, "required": [key for key in types if key not in optional]})


TOOLS = [tool("get_time", city="string", hour="integer", exact="boolean"), tool("get_tide", port="string")]


OPENING = '<tool_call>\n{"name": "get_time", "arguments": {"city": "'


def proposer(prompt="", tools=()):
    outlines = Outlines(find_family("hermes3").syntax, BYTES).of(tools)
    values = likely_values(Conversation([Message("user", prompt)], tools), BYTES)
    return Proposer(BYTES.encode(prompt), outlines, values)


def after(proposer, text):
    """Each token is shown as it is written, as in a reply."""
    for token in BYTES.encode(text):
        proposer.extend([token])
        draft = proposer.propose()
    return BYTES.text(*draft)


def test_a_call_is_proposed_up_to_each_choice():
    call = proposer(tools=TOOLS)
    assert after(call, "Let me look.") == ""
    assert after(call, "<tool_call>") == '\n{"name": "get_ti'
    assert after(call, '\n{"name": "get_tim') == 'e", "arguments": {"city": "'
    assert after(call, 'e", "arguments": {"city": "Osl') == ""
    assert after(call, 'o"') == ', "hour": '
    assert after(call, ', "hour": 7,') == ' "exact": '
    assert after(call, ' "exact": false}') == "}\n</tool_call>"
    assert after(call, "}\n</tool_call>\n<tool_call>") == '\n{"name": "get_ti'


def test_a_value_that_the_user_named_is_proposed_with_the_frame_after_it():
    call = proposer("Is it 14 o'clock in Port Moresby, or in Porto?", TOOLS)
    assert after(call, OPENING) == ""
    assert after(call, "P") == "ort"
    assert after(call, "ort ") == 'Moresby", "hour": '
    assert after(call, 'Moresby", "hour": 1') == '4, "exact": '


def test_a_draft_stops_before_an_optional_parameter():
    call = proposer("Time in Suva?", [tool("get_time", ["hour"], city="string", hour="integer")])
    assert after(call, OPENING + "S") == 'uva"'
    assert after(call, 'uva"}') == "}\n</tool_call>"


def test_a_value_that_misled_is_not_tried_again():
    call = proposer("Time in Suva?", TOOLS)
    call.learn(0, len(after(call, OPENING + "S")))
    assert after(call, 'ofia"}}\n</tool_call>\n' + OPENING + "S") != 'uva", "hour": '


def test_an_opening_that_misled_is_not_tried_again():
    call = proposer(tools=TOOLS)
    call.learn(0, len(after(call, "<tool_call>")))
    assert after(call, "x<tool_call>") == ""


def test_a_copy_is_trusted_as_far_as_it_has_matched():
    copy = proposer("the quick brown fox jumps over a lazy dog|")
    assert after(copy, "qui") == ""
    assert after(copy, "ck b") == "rown fo"


def test_the_latest_of_two_sources_is_copied():
    assert after(proposer("version one, version two!|"), "version ") == "two!|ver"


def test_wrong_copies_ask_for_a_longer_match_until_one_is_right():
    copy = proposer("abcdefghijklmnopqrstuvwxyz|")
    copy.learn(0, len(after(copy, "abcdef")))
    assert after(copy, "-abcdef") == ""
    draft = after(copy, "ghijkl")
    copy.learn(len(draft), len(draft))
    assert after(copy, "+abcdef") == "ghijkl"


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
