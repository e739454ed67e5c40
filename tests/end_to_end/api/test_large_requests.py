"""Requests that are small to send, and large to answer."""

import pytest

from ovms_py.api import limits
from scripts.support.launcher import MODEL


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("completions", {"prompt": "word " * 360_000, "echo": True, "n": 128}, "echo"),
        ("completions", {"prompt": [1000] * 100_000, "echo": True, "n": 128}, "echo"),
        ("tokenize", {"text": ["a" * limits.TOKENIZED_LENGTH, "b"]}, "text"),
    ],
    ids=["echoed text", "echoed ids", "tokenize"],
)
def test_past_a_limit_comes_a_refusal_that_names_it(server, route, fields, param):
    response = server.http.post(f"/v1/{route}", json={"model": MODEL} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert "limit" in response.json()["error"]["message"]


def test_each_choice_echoes_its_own_prompt(server):
    ids = server.http.post("/v1/tokenize", json={"model": MODEL, "text": "In ids"}).json()["tokens"]
    reply = server.openai.completions.create(model=MODEL, prompt=[ids, "In text"], echo=True, n=2, max_tokens=0)
    assert [choice.text for choice in reply.choices] == ["In ids", "In ids", "In text", "In text"]
