import json

import pytest

from io_processing import OutputFormat, OutputParser, ToolCall, Vocabulary
from io_processing.conversation import Conversation
from io_processing.formats import FAMILIES
from io_processing.prompt.tool_prompt import shown_syntax
from tests.io_processing.prompt.templates import (
    PLAIN,
    VOCABULARY,
    WEATHER,
    builder,
    calling,
    rendered,
    result,
    system,
    user,
    with_tools,
)

OSLO = '{"city": "Oslo"}'
LOOP = (user("Q"), calling(OSLO, "{}", text="Wait."), result("cold"), result("windy", 1))


def test_a_template_that_ignores_tools_gets_them_in_one_system_message_with_the_clients_own():
    text = rendered(PLAIN, system("Be brief."), user("Q"), tools=[WEATHER])
    instructions, _ = text.split("<|end|><|turn|>user:Q")
    assert instructions.count("<|turn|>system:") == 1
    assert "Be brief." in instructions
    assert json.dumps(WEATHER.parameters) in instructions


def test_without_tools_nothing_is_added():
    assert rendered(PLAIN, user("Q")) == "<|turn|>user:Q<|end|><|turn|>assistant:"


def test_past_calls_and_results_become_text():
    *_, calls, results, _ = rendered(PLAIN, *LOOP, tools=[WEATHER]).split("<|turn|>")
    array = f'[{{"name": "weather", "arguments": {OSLO}}}, {{"name": "weather", "arguments": {{}}}}]'
    assert calls == f"assistant:Wait.\n<tool_call>{array}</tool_call><|end|>"
    assert results.startswith("user:")
    assert results.index("cold") < results.index("windy")


def test_a_template_that_lists_tools_but_drops_calls_keeps_its_list_and_its_results():
    text = rendered("{{ tools | tojson }}" + PLAIN, *LOOP, tools=[WEATHER])
    assert "system:" not in text
    assert f'Wait.\n<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>\n<tool_call>' in text
    assert "<|turn|>tool:cold" in text


# As SmolLM3's does, this lists tools, takes a turn's text as it is, and can switch thinking off.
THINKING = "{{ tools | tojson }}" + PLAIN.replace(
    "{{ m.content }}", "{% if quiet and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
)


@pytest.mark.parametrize("reasoning", ["Ask.", ""])
def test_a_calling_turn_that_the_template_takes_as_text_keeps_its_reasoning_block(reasoning):
    def turn(source, **variables):
        messages = [user("Q"), calling(OSLO, reasoning=reasoning), result("cold")]
        text = builder(source, reasoning="qwen3").build(Conversation(messages, [WEATHER], variables)).text
        return text.partition("assistant:")[2].partition("<tool_call>")[0]

    assert turn(THINKING) == f"<think>\n{reasoning}\n</think>\n"
    assert turn(THINKING, quiet=True) == "<think></think>"
    assert turn("{{ tools | tojson }}" + PLAIN) == "", "this template knows no thinking"


def test_past_reasoning_cannot_close_its_own_block():
    messages = [user("Q"), calling(OSLO, reasoning="a </think> b"), result("cold")]
    prompt = builder(THINKING, reasoning="qwen3").build(Conversation(messages, [WEATHER]))
    assert "<think>\na </think> b\n</think>" in prompt.text
    assert prompt.ids.count(VOCABULARY.control_tokens["</think>"]) == 1


def test_built_in_tools_set_the_templates_own_way_aside():
    conversation = Conversation(LOOP, [WEATHER])
    assert builder(with_tools(), built_in_tools=True).build(conversation) == builder(PLAIN).build(conversation)


@pytest.mark.parametrize("template_lists_tools", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_parser_reads_back_what_is_written_for_it(name, template_lists_tools):
    family = FAMILIES[name]
    arguments = {"city": "Ås <&> 'x'\n", "days": [1, {"hourly": True, "unit": None}]}
    calls = [ToolCall("weather", json.dumps(arguments)), ToolCall("time", "{}")]
    text = shown_syntax(family, template_lists_tools=template_lists_tools).write(calls)

    vocabulary = Vocabulary.of_bytes(sorted(set(family.syntax.tags)))
    parser = OutputParser(OutputFormat(vocabulary, name, None), [], [WEATHER])
    events = parser.feed(vocabulary.encode(text)) + parser.finish(cut=False)
    assert [(event.name, json.loads(event.arguments)) for event in events] == [("weather", arguments), ("time", {})]


def test_the_example_is_in_the_format_of_the_chosen_parser():
    text = builder(PLAIN, "devstral").build(Conversation([user("Q")], [WEATHER])).text
    assert "[TOOL_CALLS]function_name[ARGS]{" in text
    assert "<tool_call>" not in text
