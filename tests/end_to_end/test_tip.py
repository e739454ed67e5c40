"""A real model, unaided, through the official client."""

import json
import re

import pytest

from scripts.support.launcher import MODEL, serve_model
from scripts.support.tested_models import pulled

pytestmark = pytest.mark.slow

NUMBER = {"type": "number"}
TIP = {
    "type": "function",
    "function": {
        "name": "calculate_tip",
        "description": "Calculate the tip for a bill.",
        "parameters": {
            "type": "object",
            "properties": {"bill_total": NUMBER, "tip_percentage": NUMBER},
            "required": ["bill_total", "tip_percentage"],
        },
    },
}
QUESTION = {"role": "user", "content": "What is an 18% tip on a $100 bill? Use the tool."}
REQUEST = {"model": MODEL, "tools": [TIP], "temperature": 0, "max_tokens": 100}


@pytest.fixture(scope="module", params=["built-in tool prompt", "own template"])
def server(request):
    if request.param == "built-in tool prompt":
        yield request.getfixturevalue("large_server")
        return
    with serve_model(pulled("granite")) as granite:
        assert "CPU, batching" in granite.log and "built-in tool prompt" not in granite.log
        yield granite


def assert_is_the_tip_call(function):
    assert function.name == "calculate_tip"
    assert json.loads(function.arguments) == {"bill_total": 100, "tip_percentage": 18}


def test_the_model_calls_the_tool_and_answers_from_its_result(server):
    create = server.openai.chat.completions.create
    choice = create(messages=[QUESTION], **REQUEST).choices[0]
    (call,) = choice.message.tool_calls
    assert_is_the_tip_call(call.function)
    assert choice.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"tip": 18.0}'}
    answer = create(messages=[QUESTION, choice.message, result], **REQUEST).choices[0]
    assert answer.finish_reason == "stop"
    assert re.search(r"\$18\b", answer.message.content)
    assert not re.search(r"[<{]", answer.message.content), "the answer copies markup from the prompt"


def test_a_streamed_call_comes_in_one_delta(server):
    chunks = list(server.openai.chat.completions.create(messages=[QUESTION], stream=True, **REQUEST))
    (call,) = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert_is_the_tip_call(call.function)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
