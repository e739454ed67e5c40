"""However a request asks for its last message to be continued, a response format meets the same prefill."""

import json

import pytest

from scripts.support import playback
from scripts.support.launcher import serve_model
from tests.support.chat import post_chat

WAYS = [
    {"continue_final_message": True},
    {"add_generation_prompt": False},
    {"chat_template_kwargs": {"add_generation_prompt": False}},
]
CITY = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


@pytest.fixture(scope="module")
def server():
    with serve_model(playback.build({"prose": "No."}, "devstral").folder, "--reasoning_parser", "none") as server:
        yield server


def continued(server, begun, way):
    messages = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": begun}]
    return post_chat(server, "", messages=messages, response_format=FORMAT, max_tokens=200, **way)


@pytest.mark.parametrize("way", WAYS)
def test_a_format_is_refused_for_an_answer_that_has_begun(server, way):
    response = continued(server, "It is", way)
    assert response.status_code == 400
    error = response.json()["error"]
    assert error["param"] == "response_format" and "has begun" in error["message"]


@pytest.mark.parametrize("way", WAYS)
def test_an_empty_last_message_has_begun_nothing(server, way):
    [choice] = continued(server, "", way).json()["choices"]
    assert json.loads(choice["message"]["content"]) == {"city": "Oslo"}
