import pytest

from io_processing import ToolCall
from io_processing.conversation import Conversation, Message
from io_processing.prompt.template import packaged
from tests.io_processing.prompt.templates import WEATHER, assistant, builder, calling, rendered, result, system, user

SOURCE = packaged("nemotron_nano_v2")


def test_layout():
    past = calling('{"city": "Ås"}', "{}", text="Hmm.</think> Wait.")
    text = rendered(SOURCE, system("S"), user("Q"), past, result("1"), result("2", 1), assistant("A"), user("B"))
    assert text == (
        "<SPECIAL_10>System\nS\n"
        "<SPECIAL_11>User\nQ\n"
        "<SPECIAL_11>Assistant\nWait.\n\n"
        '<TOOLCALL>[{"name": "weather", "arguments": {"city": "Ås"}}, {"name": "weather", "arguments": {}}]'
        "</TOOLCALL>\n<SPECIAL_12>\n"
        "<SPECIAL_11>User\n<TOOL_RESPONSE>[1, 2]</TOOL_RESPONSE>\n"
        "<SPECIAL_11>Assistant\nA\n<SPECIAL_12>\n"
        "<SPECIAL_11>User\nB\n"
        "<SPECIAL_11>Assistant\n<think>\n"
    )


def test_tools_are_listed_without_their_wrapper():
    assert '<AVAILABLE_TOOLS>[{"name": "weather", "description": ' in rendered(SOURCE, user("Q"), tools=[WEATHER])


def test_names_are_written_as_json():
    text = rendered(SOURCE, user("Q"), Message("assistant", tool_calls=[ToolCall('say "hi"', "{}")]))
    assert '{"name": "say \\"hi\\"", ' in text


@pytest.mark.parametrize(
    ("instruction", "question", "variables", "shown", "ending"),
    [
        ("/no_think", "Q", {}, "Q", "<think></think>"),
        ("/no_think", "Q /think", {}, "Q", "<think>\n"),
        ("", "Q", {"enable_thinking": False}, "Q", "<think></think>"),
        ("/no_think", "See docs/thinking.md:\n\n    a  b", {}, "See docs/thinking.md:\n\n    a  b", "<think></think>"),
    ],
)
def test_the_last_switch_decides_on_thinking(instruction, question, variables, shown, ending):
    text = rendered(SOURCE, system(instruction), user(question), **variables)
    assert text == f"<SPECIAL_10>System\n\n<SPECIAL_11>User\n{shown}\n<SPECIAL_11>Assistant\n{ending}"


def test_a_prefill_is_the_start_of_the_answer():
    prompt = builder(SOURCE).build(Conversation([user("Q"), assistant("It is")], prefill=True))
    assert prompt.text.endswith("Assistant\n<think></think>It is")
