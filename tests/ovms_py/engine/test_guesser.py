import pytest

from io_processing import Vocabulary
from io_processing.conversation import Tool
from io_processing.formats import FAMILIES, find_family
from io_processing.prompt.outline import Outlines
from ovms_py.engine.guesser import Guesser

BYTES = Vocabulary.of_bytes(["<tool_call>", "</tool_call>"])


def tool(name, **types):
    return Tool(name, parameters={"type": "object", "properties": {key: {"type": it} for key, it in types.items()}})


TOOLS = [tool("get_time", city="string", hour="integer", exact="boolean"), tool("get_tide", port="string")]


def guesser(prompt="", tools=()):
    syntax = find_family("hermes3").syntax
    return Guesser(BYTES.encode(prompt), Outlines(syntax, BYTES).of(tools))


def after(guesser, text):
    """Each token is shown as it is written, as in a reply."""
    for token in BYTES.encode(text):
        guesser.extend([token])
        guess = guesser.guess()
    return BYTES.text(*guess)


def test_a_call_is_guessed_up_to_each_choice():
    call = guesser(tools=TOOLS)
    assert after(call, "Let me look.") == ""
    assert after(call, "<tool_call>") == '\n{"name": "get_ti'
    assert after(call, '\n{"name": "get_tim') == 'e", "arguments": {"city": "'
    assert after(call, 'e", "arguments": {"city": "Osl') == ""
    assert after(call, 'o"') == ', "hour": '
    assert after(call, ', "hour": 7,') == ' "exact": '
    assert after(call, ' "exact": false}') == "}\n</tool_call>"
    assert after(call, "}\n</tool_call>\n<tool_call>") == '\n{"name": "get_ti'


def test_an_opening_that_misled_is_not_tried_again():
    call = guesser(tools=TOOLS)
    call.learn(0, len(after(call, "<tool_call>")))
    assert after(call, "x<tool_call>") == ""


def test_a_copy_is_trusted_as_far_as_it_has_matched():
    copy = guesser("the quick brown fox jumps over a lazy dog|")
    assert after(copy, "qui") == ""
    assert after(copy, "ck b") == "rown fo"


def test_the_latest_of_two_sources_is_copied():
    assert after(guesser("version one, version two!|"), "version ") == "two!|ver"


def test_wrong_copies_ask_for_a_longer_match_until_one_is_right():
    copy = guesser("abcdefghijklmnopqrstuvwxyz|")
    copy.learn(0, len(after(copy, "abcdef")))
    assert after(copy, "-abcdef") == ""
    guess = after(copy, "ghijkl")
    copy.learn(len(guess), len(guess))
    assert after(copy, "+abcdef") == "ghijkl"


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"properties": []},
        {"properties": {"a": True}},
        {"type": "string"},
        {"properties": {"\ud800 <": {"type": []}, "": {"type": "array", "items": []}}},
    ],
    ids=ascii,
)
@pytest.mark.parametrize("family", FAMILIES.values(), ids=lambda family: family.name)
def test_any_schema_has_an_outline_that_names_the_tool(family, parameters):
    (runs,) = Outlines(family.syntax, BYTES).of([Tool("odd_tool", parameters=parameters)])
    assert "odd_tool" in BYTES.text(*runs[0])
