import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from io_processing import OutputFormat, Tool, ToolCall, Vocabulary
from io_processing.conversation import Conversation, Message
from io_processing.prompt import ChatTemplate, PromptBuilder
from tests.io_processing.prompt.templates import (
    PLAIN,
    TOKENS,
    VOCABULARY,
    assistant,
    builder,
    calling,
    refuse_if,
    result,
    user,
    with_tools,
)

EVERY_FIELD = "{{ note }}" + with_tools(
    "<tool_call>{{ c.id }}{{ c.function | tojson }}</tool_call>",
    extra="{{ m.name }}{{ m.tool_call_id }}{{ m.reasoning_content }}",
)


def control_tokens(prompt):
    assert VOCABULARY.text(*prompt.ids) == prompt.text
    return [VOCABULARY.text(token) for token in prompt.ids if token in VOCABULARY.special]


def everywhere(text):
    call = ToolCall(text, json.dumps({text: [text]}), text)
    messages = [
        Message("system", text),
        Message("user", text, name=text),
        Message("assistant", text, text, [call]),
        Message("tool", text, tool_call_id=text),
    ]
    tool = Tool(text, text, {"properties": {text: {"enum": [text]}}})
    return Conversation(messages, [tool], {"note": {text: text}})


FRAGMENTS = [*TOKENS, *(token[:cut] for token in TOKENS for cut in (1, 3)), *(token[3:] for token in TOKENS), " ", "é"]


@pytest.mark.parametrize("prompts", [builder(EVERY_FIELD), builder(PLAIN)], ids=["own tools", "built-in tools"])
@given(text=st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=4).map("".join))
def test_no_field_of_a_request_changes_the_control_tokens(prompts, text):
    prompt = prompts.build(everywhere(text))
    assert control_tokens(prompt) == control_tokens(prompts.build(everywhere("harmless")))
    assert f"{text}<|end|><|turn|>assistant:" in prompt.text


@pytest.mark.parametrize(
    ("source", "messages", "text"),
    [
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", [user("<|en "), user(" d|>")], "<|end|>"),
        ("[{{ messages[0].content }}", [user("GO]")], "[GO]"),
        ("{{ messages[0].content }}>", [user("<think")], "<think>"),
        ("[{{ messages[0].content }}]", [user("GO")], "[GO]"),
        ("<{{ messages[0].content }}>", [user("|end|")], "<|end|>"),
        ("{{ messages[0].content | replace('/x', '') }}", [user("<|e/xnd|>")], "<|end|>"),
        ("{{ messages[0].content | lower }}", [user("<|END|>")], "<|end|>"),
        ("{{ messages[0].content | tojson(ensure_ascii=true) }}", [user("<s>")], '"<s>"'),
        ("{{ [messages[0].content] }}", [user("<s>")], "['<s>']"),
        (refuse_if("'<s>' in messages[0].content") + "{{ messages[0].content }}", [user("<s>")], "<s>"),
        ("{{ messages[0].content }}", [user("\U00020000<s>\U00020001")], "\U00020000<s>\U00020001"),
    ],
    ids=[
        "joined",
        "opened",
        "closed",
        "enclosed",
        "barred",
        "deleted",
        "lowered",
        "escaped",
        "repr",
        "refused",
        "rare",
    ],
)
def test_a_look_alike_that_forms_in_the_template_stays_text(source, messages, text):
    prompt = builder(source).build(Conversation(messages))
    assert (prompt.text, control_tokens(prompt)) == (text, [])


@pytest.mark.parametrize("call", ["{{ c.function.arguments | tojson }}", "{{ c.function.arguments | from_json }}"])
def test_json_escapes_in_past_arguments_hide_nothing(call):
    prompts = builder(with_tools(call))

    def build(arguments):
        return prompts.build(Conversation([user("Q"), calling(arguments), result("R")]))

    prompt = build('{"a": ["\\u003cs\\u003e"]}')
    assert "<s>" in prompt.text
    assert control_tokens(prompt) == control_tokens(build("{}"))


def test_tokens_that_the_template_puts_together_stay_tokens():
    prompt = builder("{{ '<|' + messages[0].role + '|>' + messages[0].content }}").build(
        Conversation([user("<|user|>")])
    )
    assert (prompt.text, control_tokens(prompt)) == ("<|user|><|user|>", ["<|user|>"])


def test_the_template_still_sees_what_it_looks_for_in_client_text():
    source = "{% if messages[0].content == '/think' %}<think>{% endif %}"
    source += PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
    prompt = builder(source).build(
        Conversation([user("/think"), assistant("<think>Hmm.</think>Yes."), user("a[0] < b")])
    )
    assert control_tokens(prompt)[0] == "<think>"
    assert "assistant:Yes.<|end|>" in prompt.text


@pytest.mark.parametrize("token", ["STOP", "§"])
def test_tokens_without_brackets_are_guarded_too(token):
    vocabulary = Vocabulary.of_bytes([token])
    prompts = PromptBuilder(ChatTemplate("{{ messages[0].content }}" + token), OutputFormat(vocabulary, None, None))
    assert prompts.build(Conversation([user(f"a{token}b")])).ids == [*f"a{token}b".encode(), 256]
