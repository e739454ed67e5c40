"""A model whose format is in no table, served with no parser flags."""

import pytest

from scripts.support import playback
from scripts.support.launcher import MODEL, serve_model
from tests.end_to_end.test_families import CALLS, TOOLS, answered, ask, calls_in

TOKENS = {"special": ["<|in|>", "<|out|>", "<|then|>", "<|over|>"], "added": [], "eos": "<|over|>"}
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|in|>{{ m.role }}<|then|>"
    "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
    "<|in|>ponder<|then|>{{ m.reasoning_content }}<|out|>ponder<|then|>"
    "{% if m.content %}<|in|>say<|then|>{{ m.content }}<|out|>say<|then|>{% endif %}"
    "{% for c in m.tool_calls %}<|in|>use tool='{{ c.function.name }}' n={{ loop.index }}<|then|>"
    "{% for k, v in c.function.arguments.items() %}<|in|>set {{ k }}<|then|>{{ v if v is string else v | tojson }}"
    "<|out|>set<|then|>{% endfor %}<|out|>use<|then|>{% endfor %}{% endif %}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|in|>assistant<|then|><|in|>ponder<|then|>{% endif %}"
)
THOUGHT = "Hmm.⟦<|out|>⟧ponder⟦<|then|>⟧"
WRITTEN_CALLS = (
    "⟦<|in|>⟧use tool='get-weather' n=1⟦<|then|>⟧⟦<|in|>⟧set city⟦<|then|>⟧Tromsø 🦜⟦<|out|>⟧set⟦<|then|>⟧"
    "⟦<|out|>⟧use⟦<|then|>⟧⟦<|in|>⟧use tool='get-weather' n=2⟦<|then|>⟧⟦<|out|>⟧use⟦<|then|>⟧"
)
ANSWER = "Cold. I wrote <|in|>use tool='get-weather' n=1<|then|><|out|>use<|then|>."


@pytest.fixture(scope="module")
def model():
    replies = {
        "call": THOUGHT + WRITTEN_CALLS,
        "answer": f"{THOUGHT}⟦<|in|>⟧say⟦<|then|>⟧{ANSWER}⟦<|out|>⟧say⟦<|then|>⟧",
        "stranger": THOUGHT + WRITTEN_CALLS.replace("get-weather", "get-wealthy"),
    }
    after_cue = "<|over|><|in|>assistant<|then|><|in|>ponder<|then|>"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(playback.TAGS, "unseen", TOKENS)
        return playback.build(replies, "unseen", template=TEMPLATE, after_cue=after_cue)


@pytest.fixture(scope="module")
def server(model):
    with serve_model(model.folder) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_it_reasons_calls_and_answers(model, server, stream):
    messages = model.messages("call")
    [choice] = ask(server, messages, stream=stream).choices
    assert (choice.message.reasoning_content, calls_in(choice.message)) == ("Hmm.", CALLS)
    assert (choice.message.content or "", choice.finish_reason) == ("", "tool_calls")

    [choice] = ask(server, [*messages, *answered(choice.message, "4", model.cue("answer"))], stream=stream).choices
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
    assert "tool parser inferred (it was learned from the template" in server.log


def required(model, server, reply):
    request = {"model": MODEL, "messages": model.messages(reply), "tools": TOOLS, "temperature": 0, "max_tokens": 400}
    return server.openai.chat.completions.create(**request, tool_choice="required")


def test_a_required_call_is_left_as_the_model_writes_it(model, server):
    reply = required(model, server, "call")
    assert calls_in(reply.choices[0].message) == CALLS
    assert reply.usage.completion_tokens == model.lengths["call"] + 1


def test_a_required_call_is_to_a_listed_tool(model, server):
    assert calls_in(ask(server, model.messages("stranger")).choices[0].message)[0][0] == "get-wealthy"
    assert {name for name, _ in calls_in(required(model, server, "stranger").choices[0].message)} == {"get-weather"}
