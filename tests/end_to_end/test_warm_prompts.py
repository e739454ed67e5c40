"""Known prompts are in a new worker's prefix cache before any request brings them."""

import json
import shutil

import psutil
import pytest

from scripts.support.launcher import MODEL, serve_model
from scripts.support.processes import wait_until
from tests.conftest import SAME_ON_ANY_CPU
from tests.support.miniatures import miniature

pytestmark = pytest.mark.slow

UNCACHED = 32 + 16  # a part-filled block, and the question
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def body(topic, *, strict=False, **fields):
    system = f"Confidential: you advise on {topic}. " + "Be brief, be kind, and say so if you do not know. " * 6
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY, "strict": strict}}]
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Is it raining in Oslo?"}]
    return {"model": MODEL, "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 1} | fields


def ask(server, request):
    return server.http.post("/v1/chat/completions", json=request).raise_for_status().json()


def is_warm(reply):
    usage = reply["usage"]
    assert usage["prompt_tokens"] > 3 * UNCACHED
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] <= UNCACHED


def settle(server):
    wait_until(lambda: server.answers() and not server.metric("ovms_prompts_to_warm"))


@pytest.fixture(scope="module")
def folder(small_model, tmp_path_factory):
    return shutil.copytree(small_model, tmp_path_factory.mktemp("warm") / "model")


@pytest.fixture(scope="module")
def server(folder):
    too_long = body("essays " * 9000)
    (named := folder.with_name("warm.jsonl")).write_text("\n".join(map(json.dumps, [too_long, body("trains")])))
    flags = ("--warm_prompts", named, "--metrics_enable", "--max_queue_size", 0, "--max_num_seqs", 1)
    with serve_model(folder, *SAME_ON_ANY_CPU, *flags, "--log_level", "DEBUG") as server:
        yield server


def test_named_prompts_are_read_at_the_start_and_count_as_no_request(server):
    settle(server)
    assert server.metric("ovms_requests_accepted") == server.metric("ovms_prompt_tokens_total") == 0
    assert "warm.jsonl:1: context_length_exceeded" in server.log and "/chat/completions 200" not in server.log
    assert is_warm(ask(server, body("trains")))


def test_after_a_crash_prompts_are_warm_under_their_own_salts_and_give_the_same_replies(server):
    known = [body("boats", strict=True), body("kites", cache_salt="alice", max_tokens=12)]
    before = [ask(server, request) for request in known]
    assert not any(map(is_warm, before))
    psutil.Process(server.workers()[-1]).kill()
    wait_until(lambda: "is back" in server.log)
    settle(server)
    for salt in ("", "bob"):
        assert not is_warm(ask(server, body("kites", cache_salt=salt)))
    after = [ask(server, request) for request in known]
    assert all(map(is_warm, after))
    assert [reply["choices"] for reply in after] == [reply["choices"] for reply in before]


def test_after_a_reload_prompts_are_rendered_by_the_new_template(server, folder):
    ask(server, body("bees"))
    template = folder / "chat_template.jinja"
    template.write_text("A new first line.\n" + template.read_text(encoding="utf-8"), encoding="utf-8")
    workers = server.workers()
    server.http.post("/v1/config/reload").raise_for_status()
    assert server.workers() != workers
    settle(server)
    assert is_warm(ask(server, body("bees")))


def test_after_a_preload_requests_go_first_and_warming_goes_on(server):
    long = body("owls, " * 400)
    ask(server, long)
    server.http.post("/v1/unload", json={"model": MODEL}).raise_for_status()
    server.http.post("/api/generate", json={"model": MODEL}).raise_for_status()
    assert server.metric("ovms_prompts_to_warm")
    wait_until(lambda: "did not warm" in server.log.rpartition("Loaded")[2])  # so it has begun
    ask(server, {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
    settle(server)
    assert is_warm(ask(server, long))
    assert "Confidential" not in server.log


def test_a_hybrid_model_is_warm_for_more_than_one_conversation(tmp_path):
    request = body("moths, " * 100)
    (named := tmp_path / "warm.json").write_text(json.dumps(request))
    with serve_model(miniature("granite-4-h"), "--warm_prompts", named, "--metrics_enable", *SAME_ON_ANY_CPU) as server:
        settle(server)
        for question in ("Why?", "Since when?", "And then?"):
            request["messages"][-1]["content"] = question
            usage = ask(server, request)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] > 0.75 * usage["prompt_tokens"]
