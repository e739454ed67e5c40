from datetime import date

import pytest

from io_processing import Tool
from io_processing.conversation import Conversation
from io_processing.prompt import PromptError
from tests.io_processing.prompt.templates import PLAIN, WEATHER, assistant, builder, calling, rendered, user, with_tools


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ eos_token }}", "<s></s>"),
        ("{{ {'b': 'é<&', 'a': 1} | tojson }}", '{"b": "é<&", "a": 1}'),
        ("{{ {'a': 1} | tojson(indent=1) }}", '{\n "a": 1\n}'),
        ("  {% if true %}\nkept\n  {% endif %}\n", "kept\n"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("{% generation %}said{% endgeneration %}", "said"),
        ("{{ tools }} {{ documents }}", "None None"),
    ],
)
def test_templates_run_as_under_transformers(source, expected):
    assert rendered(source, user("Q")) == expected


def test_templates_know_the_date():
    before = date.today()
    assert before <= date.fromisoformat(rendered("{{ strftime_now('%Y-%m-%d') }}", user("Q"))) <= date.today()


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{% include 'a' %}"])
def test_templates_stay_in_their_sandbox(source):
    with pytest.raises(PromptError):
        builder(source)


def test_a_template_that_grows_lists_changes_only_its_own_copy():
    given = ["a"]
    assert rendered("{{ words.append('b') or words | join if words }}", user("Q"), words=given) == "ab"
    assert given == ["a"]
    with pytest.raises(PromptError):
        builder("{{ [].append(1) }}{{ messages.__class__.__mro__ }}")


def test_a_template_that_knows_no_tools_gets_them_as_functions():
    source = "{{ datetime + (functions | from_json | map(attribute='function.name') | join) }}"
    assert rendered(source, user("Q"), tools=[WEATHER]).endswith(f"{date.today().year}weather")


def test_client_text_is_never_run_as_a_template():
    assert (
        rendered("{{ messages[0].content }}{{ extra }}", user("{{ 1 + 1 }}"), extra="{{ 2 }}") == "{{ 1 + 1 }}{{ 2 }}"
    )


@pytest.mark.parametrize("name", ["messages", "tools", "bos_token", "chat_template", "raise_exception", "namespace"])
def test_a_reserved_variable_is_refused_by_name(name):
    with pytest.raises(PromptError, match=name) as refusal:
        builder(PLAIN).build(Conversation([user("Q")], template_variables={name: "x"}))
    assert refusal.value.field == "chat_template_kwargs"


@pytest.mark.parametrize("how", [{"prefill": True}, {"template_variables": {"add_generation_prompt": False}}])
def test_prefill_leaves_the_last_turn_open(how):
    prompt = builder(PLAIN).build(Conversation([user("It is"), assistant("It is ")], **how))
    assert prompt.text == "<|turn|>user:It is<|end|><|turn|>assistant:It is "
    assert prompt.prefill


def test_without_prefill_a_last_assistant_turn_is_closed():
    prompt = builder(PLAIN).build(Conversation([user("Q"), assistant("A")]))
    assert prompt.text.endswith("assistant:A<|end|><|turn|>assistant:")
    assert not prompt.prefill


def test_add_generation_prompt_false_opens_no_turn():
    assert rendered(PLAIN, user("Q"), add_generation_prompt=False) == "<|turn|>user:Q<|end|>"
    with pytest.raises(PromptError, match="true or false"):
        rendered(PLAIN, user("Q"), add_generation_prompt="false")


@pytest.mark.parametrize("last", [user("Q"), calling("{}")])
def test_only_the_assistants_text_can_be_continued(last):
    with pytest.raises(PromptError, match="can be continued"):
        builder(with_tools()).build(Conversation([user("Q"), last], prefill=True))


def test_an_empty_conversation_is_refused():
    with pytest.raises(PromptError, match="at least one message"):
        rendered(PLAIN)


def test_lone_surrogates_are_replaced_and_nul_is_kept():
    text = rendered(with_tools(), user("a\ud800b\0c"), calling('{"key": "\\udc00"}'))
    assert "a\ufffdb\0c" in text
    assert '"key": "\ufffd"' in text


def test_a_bottomless_schema_is_a_clear_error():
    schema = {}
    for _ in range(5000):
        schema = {"items": schema}
    with pytest.raises(PromptError, match="nested too deeply"):
        rendered(with_tools(), user("Q"), tools=[Tool("deep", parameters=schema)])
