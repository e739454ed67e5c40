import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from io_processing import Tool, ToolCall
from io_processing.conversation import Conversation, Message
from io_processing.prompt import PromptError
from tests.io_processing.prompt.templates import (
    PLAIN,
    STRICT,
    WEATHER,
    assistant,
    builder,
    calling,
    refuse_if,
    rendered,
    result,
    system,
    user,
    with_tools,
)

OSLO = '{"city": "Oslo"}'
LOOP = (user("Q"), calling(OSLO), result("R"))


def turns(text):
    return re.findall(r"<\|turn\|>(.*?)<\|end\|>", text, re.DOTALL)


def test_a_template_that_takes_everything_gets_the_conversation_as_it_is():
    messages = [system("A"), system("B"), assistant(""), user("C"), user("D"), system("E")]
    assert turns(rendered(PLAIN, *messages)) == [f"{message.role}:{message.content}" for message in messages]


def test_text_beside_a_call_gives_way_only_where_it_would_take_the_calls_place():
    messages = [user("Q"), calling(OSLO, text="Wait."), result("R")]
    either = with_tools("{% if not m.content %}{{ c.function.arguments | tojson }}{% endif %}")
    assert turns(rendered(either, *messages))[1] == f"assistant:{OSLO}"
    assert turns(rendered(with_tools("{{ c.function.arguments | tojson }}"), *messages))[1] == f"assistant:Wait.{OSLO}"


@pytest.mark.parametrize(
    "call",
    [
        "{{ c.function.arguments | tojson }}",  # would encode text twice
        "{{ c.function.arguments }}",  # would print a Python dict
        "{{ '' + c.function.arguments }}",  # fails on a dict
        "{{ c.function.arguments | from_json | tojson }}",
        "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}",
    ],
)
def test_arguments_come_as_the_template_wants_them(call):
    assert turns(rendered(with_tools(call), *LOOP))[1] == f"assistant:{OSLO}"


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ("", {}),
        (" ", {}),
        ("null", {}),
        ("[]", {}),
        (json.dumps(OSLO), {"city": "Oslo"}),
        ('{"city": "Os', {"arguments": '{"city": "Os'}),
        ("[1, 2]", {"arguments": [1, 2]}),
        ("[" * 100_000, {"arguments": "[" * 100_000}),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_past_arguments_always_reach_the_template_as_an_object(sent, shown):
    text = rendered(with_tools("{{ c.function.arguments | tojson }}"), user("Q"), calling(sent), result("R"))
    assert json.loads(turns(text)[1].removeprefix("assistant:")) == shown


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "reasoning"])
def test_past_reasoning_goes_to_the_field_that_the_template_reads(field):
    source = with_tools(extra="{{ m." + field + " }}")
    assert "assistant:Hmm.Yes." in rendered(source, user("Q"), Message("assistant", "Yes.", "Hmm."), user("Q"))


def test_a_template_that_demands_a_reasoning_field_gets_an_empty_one():
    source = with_tools(check=refuse_if("m.role == 'assistant' and m.reasoning_content is undefined"))
    assert turns(rendered(source, user("Q"), assistant("A"), user("Q")))[1] == "assistant:A"


def test_reasoning_gives_way_where_a_call_cannot_have_both_it_and_text():
    source = with_tools(extra="{{ m.thinking }}", check=refuse_if("m.tool_calls and m.content and m.thinking"))
    assert "assistant:Wait.{" in rendered(source, user("Q"), calling(OSLO, text="Wait.", reasoning="Hmm."), result("R"))
    assert "assistant:Hmm.{" in rendered(source, user("Q"), calling(OSLO, reasoning="Hmm."), result("R"))


def test_content_beside_a_call_is_null_only_for_a_template_that_needs_it():
    call = "{% if m.content is none %}{{ c.function | tojson }}{% endif %}"
    assert builder(with_tools(call)).habits.null_content
    assert not builder(with_tools()).habits.null_content
    assert f'assistant:{{"name": "weather", "arguments": {OSLO}}}' in rendered(with_tools(call), *LOOP)


def test_a_template_for_content_parts_gets_parts():
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert rendered(source, user("Hello")) == "Hello"


def test_a_template_that_loops_over_tools_gets_a_list_even_without_any():
    assert rendered("{% for tool in tools %}{% endfor %}{{ messages[0].content }}", user("Hello")) == "Hello"


def test_developer_becomes_system_unless_the_template_knows_the_role():
    messages = Message("developer", "D"), user("Q")
    assert turns(rendered(PLAIN, *messages))[0] == "system:D"
    assert turns(rendered("{% set roles = ['developer'] %}" + PLAIN, *messages))[0] == "developer:D"


def test_system_text_joins_the_user_turn_where_there_is_no_system_role():
    source = refuse_if("messages[0].role == 'system'") + STRICT
    assert turns(rendered(source, system("S"), user("Q"))) == ["user:S\n\nQ"]


def test_system_messages_that_a_template_silently_drops_are_kept():
    source = PLAIN.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
    text = rendered(source, system("A"), system("B"), user("Q"), system("C"))
    assert turns(text) == ["system:A\n\nB", "user:Q", "user:C"]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("A"), user("B")], ["user:A\n\nB"]),
        ([user("Q"), assistant("A"), system("S"), user("B")], ["user:Q", "assistant:A", "user:S\n\nB"]),
        ([assistant("A"), user("Q")], ["user:...", "assistant:A", "user:Q"]),
        ([user("Q"), assistant(""), user("B")], ["user:Q", "assistant:...", "user:B"]),
    ],
)
def test_turns_alternate_for_a_strict_template(messages, expected):
    assert turns(rendered(STRICT, *messages)) == expected


def test_a_user_turn_after_a_result_gets_an_assistant_turn_before_it():
    assert turns(rendered(STRICT, *LOOP, user("More")))[-2:] == ["assistant:...", "user:More"]


def test_parallel_calls_are_split_and_ids_are_shortened_alike_on_both_sides():
    text = rendered(STRICT, user("Q"), calling(OSLO, '{"city": "Rome"}'), result("hot", 1), result("cold", 0))
    pattern = r"user:Q assistant:(\w{9})=weather city:Oslo tool:\1cold assistant:(\w{9})=weather city:Rome tool:\2hot"
    first, second = re.fullmatch(pattern, " ".join(turns(text))).groups()
    assert first != second


def test_results_without_ids_are_paired_with_the_calls_in_order():
    calls = Message("assistant", tool_calls=[ToolCall("first", "{}"), ToolCall("second", "{}")])
    text = rendered(with_tools(extra="{{ m.name }}"), user("Q"), calls, Message("tool", "1"), Message("tool", "2"))
    assert turns(text)[2:] == ["tool:first1", "tool:second2"]


def test_tools_without_description_or_parameters_get_defaults():
    source = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    source += "{{ t.function.parameters.properties.items() | list }}{% endfor %}" + PLAIN
    assert rendered(source, user("Q"), tools=[Tool("a"), Tool("b", parameters={})]).startswith("a[]b[]<|turn|>")


def test_a_schema_that_trips_the_template_is_listed_by_the_built_in_prompt():
    source = "{% for t in tools or [] %}{{ t.function.name }}{% for p in t.function.parameters.properties.values() %}"
    source += "{{ ':' + p.type }}{% endfor %}{% endfor %}" + PLAIN
    nullable = Tool("find", parameters={"properties": {"limit": {"type": ["integer", "null"]}}})
    assert rendered(source, user("Q"), tools=[WEATHER]).startswith("weather:string")
    assert '{"type": ["integer", "null"]}' in turns(rendered(source, user("Q"), tools=[nullable]))[0]


def test_a_refusal_that_no_plainer_form_avoids_is_passed_on():
    with pytest.raises(PromptError, match="not like that"):
        rendered(refuse_if("effort == 'huge'") + PLAIN, user("Q"), effort="huge")


MESSAGES = st.one_of(
    st.builds(Message, st.sampled_from(["system", "developer", "user", "assistant"]), st.sampled_from(["", "#"])),
    st.builds(result, st.just("#"), st.integers(0, 2)),
    st.lists(st.sampled_from(["", '{"city": "#"}', '{"#']), min_size=1, max_size=3).map(lambda sent: calling(*sent)),
)


@pytest.mark.parametrize("prompts", [builder(STRICT), builder(PLAIN)], ids=["strict", "plain"])
@given(messages=st.lists(MESSAGES, min_size=1, max_size=8))
def test_any_order_of_messages_is_accepted_and_nothing_is_lost(prompts, messages):
    numbers = iter(range(100))

    def unique(text):
        return text.replace("#", f"word{next(numbers)}_")

    messages = [
        replace(
            m, content=unique(m.content), tool_calls=[replace(c, arguments=unique(c.arguments)) for c in m.tool_calls]
        )
        for m in messages
    ]
    text = prompts.build(Conversation(messages, [WEATHER])).text
    assert sorted(re.findall(r"word\d+_", text)) == sorted(re.findall(r"word\d+_", repr(messages)))
