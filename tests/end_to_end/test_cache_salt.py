"""What one client can learn of another's prompts. tests/ovms_py/engine shows that the counts are the engine's."""

import pytest

from scripts.support.launcher import MODEL
from tests.support.chat import post_chat, reply_to

SECRET = "The safe of the {} opens with these words: " + "amber, birch, cobalt, dune, ember, fjord. " * 4


def cached(server, text, **fields):
    response = post_chat(server, text, max_tokens=1, **fields).raise_for_status()
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_three_salts_share_no_prefix_with_each_other_or_with_no_salt(batching_server):
    text, salts = SECRET.format("bank"), ["alice", "bob", "carol"]
    cached(batching_server, text)
    assert [cached(batching_server, text, cache_salt=salt) for salt in salts] == [0, 0, 0]
    assert min(cached(batching_server, text, cache_salt=salt) for salt in salts) >= 64
    cached(batching_server, other := SECRET.format("mint"), cache_salt="alice")
    assert cached(batching_server, other) <= 32  # the template's own opening


def test_a_salt_changes_no_reply(small_server):
    question = "What is the capital of France?"
    assert len({reply_to(small_server, question, max_tokens=8, cache_salt=salt) for salt in ("", "a", "b", "c")}) == 1


def test_a_salt_goes_with_any_penalty_that_keeps_it_apart(batching_server):
    text = SECRET.format("museum")
    assert [cached(batching_server, text, cache_salt=salt, presence_penalty=1) for salt in "def"] == [0, 0, 0]
    refusal = post_chat(batching_server, text, max_tokens=1, cache_salt="d", repetition_penalty=1.1)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "cache_salt")


def test_the_stateful_pipeline_reuses_nothing(stateful_server):
    text = SECRET.format("castle")
    assert [cached(stateful_server, text, cache_salt=salt, repetition_penalty=1.1) for salt in "abca"] == [0] * 4


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/responses", "/v1/messages", "/api/generate"])
def test_every_protocol_takes_the_salt(batching_server, route):
    text = SECRET.format("harbour")
    body = {"model": MODEL, "max_tokens": 1, "stream": False, "options": {"num_predict": 1, "repeat_penalty": 1.1}}
    body |= (
        {"input": text} if "responses" in route else {"prompt": text, "messages": [{"role": "user", "content": text}]}
    )
    body["repetition_penalty"] = 1.1
    assert batching_server.http.post(route, json=body).status_code == 200
    assert "cache_salt" in batching_server.http.post(route, json=body | {"cache_salt": "a"}).text
