"""A reply that the server restarts is the one that transformers writes from the same tokens."""

import json
import math

import pytest

from scripts.support.launcher import MODEL, serve_model
from scripts.support.tested_models import pulled
from tests.conftest import SAME_ON_ANY_CPU
from tests.support.chat import post_chat, reply_to
from tests.support.miniatures import miniature, miniature_source

pytestmark = pytest.mark.slow

THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n<think>\\n' }}{% endif %}"
)
BUDGET = 40  # past a block of the KV cache
QUESTION = "How warm is it in Oslo?"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "description": "The weather.", "parameters": CITY}}


def text_of(runs):
    return "".join(run["text"] for run in runs)


@pytest.fixture(scope="module", params=["LM_CB", "LM"])
def thinker(request, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(THINKING, encoding="utf-8")
    flags = ("--chat_template", template, "--reasoning_parser", "qwen3", "--tool_parser", "hermes3")
    flags += ("--thinking_budget_tokens", BUDGET, "--pipeline_type", request.param)
    with serve_model(miniature("llama"), *flags, *SAME_ON_ANY_CPU) as server:
        yield server


def test_after_the_budget_the_model_goes_on_as_in_transformers(thinker):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = miniature_source("llama")
    tokenizer, reference = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source)

    def continued(ids, count):
        return reference.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0].tolist()

    closing = tokenizer.encode("\n</think>\n\n")
    reply = post_chat(thinker, QUESTION, max_tokens=BUDGET + len(closing) + 12, inspect=True).json()
    prompt = tokenizer.encode(text_of(reply["inspection"]["prompt"]))
    expected = continued(continued(prompt, BUDGET) + closing, 12)[len(prompt) :]
    assert text_of(reply["inspection"]["reply"]) == tokenizer.decode(expected)
    assert reply["choices"][0]["message"]["content"].strip() == tokenizer.decode(expected[-12:]).strip()
    assert reply["usage"]["completion_tokens"] == len(expected)


def test_a_grammar_holds_after_the_budget(thinker):
    tool = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    fields = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    reply = post_chat(thinker, QUESTION, thinking_budget_tokens=5, max_tokens=200, **fields).json()
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["city"] in ("Oslo", "Lima")
    assert 5 <= reply["usage"]["completion_tokens_details"]["reasoning_tokens"] < 12


def test_a_format_holds_after_the_budget_of_reasoning_that_the_client_began(thinker):
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "<think>\nLet me"}]
    fields = {"messages": messages, "continue_final_message": True, "json_schema": CITY, "max_tokens": 200}
    assert json.loads(reply_to(thinker, "", **fields))["city"] in ("Oslo", "Lima")


def test_a_call_is_withheld_at_the_probability_of_its_opening():
    """test_logprobs.py holds a scored prompt to transformers. With 8-bit weights, Granite's values are not as close."""
    with serve_model(pulled("granite"), *SAME_ON_ANY_CPU) as server:

        def ask(least):
            fields = {"tools": [WEATHER], "min_tool_call_probability": least, "max_tokens": 60, "inspect": True}
            return post_chat(server, "What should I eat in Lima?", **fields).json()

        reply = ask(1)
        probability = reply["inspection"]["withheld_call"]["probability"]
        assert reply["choices"][0]["message"]["content"][0].isalpha()
        assert "tool_calls" not in reply["choices"][0]["message"]
        assert ask(probability * 0.9)["choices"][0]["finish_reason"] == "tool_calls"
        assert "withheld=1" in server.log

        text = text_of(reply["inspection"]["prompt"]) + '<tool_call>\n{"name": "'
        scored = server.openai.completions.create(model=MODEL, prompt=text, echo=True, logprobs=0, max_tokens=0)
    opening = scored.choices[0].logprobs.token_logprobs[reply["usage"]["prompt_tokens"] :]
    assert probability == pytest.approx(math.exp(sum(opening)), abs=0.01)
    assert probability < 0.9


@pytest.mark.parametrize(("fields", "length"), [({}, 1024), ({"ignore_eos": True}, 1100)])
def test_a_loop_in_the_engine_is_ended(batching_server, fields, length):
    asked = {"model": MODEL, "prompt": "One,", "logit_bias": {"28": 100}, "max_tokens": 1100}
    reply = batching_server.openai.completions.create(**asked, extra_body=fields)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (length, "length")
