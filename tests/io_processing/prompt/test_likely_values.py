import pytest

from io_processing import Vocabulary
from io_processing.conversation import Conversation, Message, Tool, ToolCall
from io_processing.prompt.likely_values import likely_values

BYTES = Vocabulary.of_bytes(["<end>"])


def values(*messages, **properties):
    conversation = Conversation(messages, [Tool("act", parameters={"properties": properties})])
    return [BYTES.text(*value) for value in likely_values(conversation, BYTES)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Visit New Delhi.", ["Visit New Delhi", "New Delhi", "Delhi"]),
        ("on 2029-11-30, at 09:15", ["on", "2029-11-30", "at", "09:15"]),
        ("mail a.b@example.org src/main.rs", ["mail", "a.b@example.org", "src/main.rs"]),
        ("$1,250,000 or 2.5kg", ["1250000", "or", "2.5kg", "2.5"]),
        ("play 'so what' Ann's", ["play", "so what", "what", "Ann", "s"]),
        ('{"état": "très bien"}', ["état", "très bien", "bien"]),
    ],
)
def test_the_phrases_of_a_message(text, expected):
    assert values(Message("user", text)) == expected


def test_calls_and_results_count_and_the_system_message_does_not():
    call = Message("assistant", tool_calls=[ToolCall("act", '{"id": 7}')])
    assert values(Message("system", "Rules"), call, Message("tool", "done")) == ["id", "7", "done"]


def test_the_choices_of_a_parameter_count():
    schemas = {
        "unit": {"enum": ["metric", 3]},
        "days": {"items": {"enum": ["Monday"]}},
        "odd": {"enum": 1},
        "any": True,
    }
    assert values(Message("user", ""), **schemas) == ["metric", "Monday"]


def test_a_spelled_control_token_stays_text():
    """The weights may lack such a token, and the engine would fail on a draft that had it."""
    conversation = Conversation([Message("user", 'say "a<end>"')], [Tool("act")])
    assert list(b"a<end>") in likely_values(conversation, BYTES)


@pytest.mark.parametrize("word", ["Word{} ", "a{}-", '"{} ', "{},000", "\ud800{}"], ids=ascii)
def test_a_long_conversation_gives_a_bounded_list_from_its_end(word):
    text = "".join(map(word.format, range(50_000))) + " and last"
    found = values(*[Message("user", text)] * 100)
    assert found[-1] == "last"
    assert sum(map(len, found)) < 20_000


def test_a_conversation_without_tools_has_none():
    assert likely_values(Conversation([Message("user", "Lima")]), BYTES) == []
