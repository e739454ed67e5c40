"""scripts/deploy/haproxy.cfg, unchanged, in front of two real replicas."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from scripts.support import playback
from scripts.support.checkout import ROOT
from scripts.support.launcher import MODEL, Server, serve_model
from scripts.support.processes import free_port, wait_until

HAPROXY = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAPROXY, reason="haproxy is not installed")]

ANSWER = "It is noon."
CONVERSATIONS = 10


@pytest.fixture(scope="module")
def model():
    return playback.build({"opening": ANSWER, "follow-up": ANSWER})


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    with ExitStack() as stack:
        start = (serve_model(model.folder, "--metrics_enable", ready="/v2/health/live") for _ in range(2))
        replicas = {f"replica{number}": stack.enter_context(server) for number, server in enumerate(start, 1)}
        wait_until(lambda: all(replica.answers() for replica in replicas.values()))
        port, log = free_port(), tmp_path_factory.mktemp("haproxy") / "log"
        env = {f"OVMS_PY_{name.upper()}": f"127.0.0.1:{replica.port}" for name, replica in replicas.items()}
        process = subprocess.Popen(
            [HAPROXY, "-db", "-f", ROOT / "scripts/deploy/haproxy.cfg"],
            env=os.environ | env | {"OVMS_PY_LISTEN": f"127.0.0.1:{port}"},
            stdout=stack.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        front = Server(port, process, log)
        wait_until(lambda: process.poll() is not None or front.answers())
        assert process.poll() is None, front.log
        yield SimpleNamespace(front=front, replicas=replicas)


def chat(cluster, messages, **options):
    """The replica that answered."""
    raw = cluster.front.openai.chat.completions.with_raw_response.create(model=MODEL, messages=messages, **options)
    assert raw.parse().choices[0].message.content == ANSWER
    return raw.headers["x-replica"]


def respond(cluster, input, **options):
    raw = cluster.front.openai.responses.with_raw_response.create(model=MODEL, input=input, **options)
    assert raw.parse().output_text == ANSWER
    return raw.headers["x-replica"], raw.parse().id


def opening(model, number):
    return f"Conversation {number}. {model.cue('opening')}"


@pytest.mark.parametrize(
    "system", [[], [{"role": "system", "content": "Shared by all. " * 20}]], ids=["bare", "system"]
)
@pytest.mark.parametrize("shape", ["chat", "chat parts", "responses"])
def test_conversations_spread_out_and_each_stays_where_it_began(cluster, model, system, shape):
    homes = set()
    for number in range(CONVERSATIONS):
        text = opening(model, number)
        first = [*system, {"role": "user", "content": [{"type": "text", "text": text}] if "parts" in shape else text}]
        later = [*first, {"role": "assistant", "content": ANSWER}, *model.messages("follow-up")]
        if shape == "responses":
            visited = {respond(cluster, turn)[0] for turn in (first, later)}
        else:
            visited = {chat(cluster, turn) for turn in (first, later)}
        assert len(visited) == 1
        homes |= visited
    assert homes == cluster.replicas.keys()


def test_a_client_that_escapes_its_text_keeps_its_replica(cluster, model):
    body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": opening(model, "你好 C:\\users")}]})
    replies = [cluster.front.http.post("/v1/chat/completions", content=body).raise_for_status() for _ in range(4)]
    assert len({reply.headers["x-replica"] for reply in replies}) == 1


@pytest.mark.parametrize("named", [{"prompt_cache_key": "mine"}, {"extra_headers": {"X-Session-Id": "mine"}}])
def test_a_named_session_stays_although_its_history_is_rewritten(cluster, model, named):
    histories = ([{"role": "user", "content": opening(model, number)}] for number in range(CONVERSATIONS))
    assert len({chat(cluster, history, **named) for history in histories}) == 1


def test_stored_responses_are_continued_fetched_and_deleted_on_their_replica(cluster, model):
    client, homes = cluster.front.openai, set()
    for number in range(CONVERSATIONS):
        home, first = respond(cluster, opening(model, number))
        # A field that pushes previous_response_id far into the body, as a large tool result does.
        body = {
            "model": MODEL,
            "padding": "x" * 300_000,
            "input": model.cue("follow-up"),
            "previous_response_id": first,
        }
        second = cluster.front.http.post("/v3/responses", json=body).raise_for_status()
        assert second.headers["x-replica"] == home
        assert client.responses.retrieve(second.json()["id"]).output_text == ANSWER
        client.responses.delete(first)
        assert cluster.replicas[home].http.get(f"/v1/responses/{first}").status_code == 404
        homes.add(home)
    assert homes == cluster.replicas.keys()


@pytest.mark.parametrize(("name", "status"), [("rebound.example", 403), ("llm.lan", 200), ("localhost", 200)])
def test_a_browser_needs_a_safe_name_and_a_program_does_not(cluster, model, name, status):
    http, body = cluster.front.http, {"model": MODEL, "messages": model.messages("opening")}
    program = {"Host": f"{name}:{cluster.front.port}"}
    browser = program | {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"}
    page = browser | {"Origin": f"http://{program['Host']}"}
    assert http.get("/v1/models", headers=browser).status_code == status
    assert http.post("/v1/chat/completions", json=body, headers=page).status_code == status
    assert http.post("/v1/chat/completions", json=body, headers=program).status_code == 200


def endless_stream(cluster, model, number):
    messages = [{"role": "user", "content": opening(model, number)}]
    options = {"stream": True, "max_tokens": 100_000, "extra_body": {"ignore_eos": True}}
    return cluster.front.openai.chat.completions.create(model=MODEL, messages=messages, **options)


def test_a_stream_arrives_as_it_is_made_and_leaving_it_stops_the_replica(cluster, model):
    with endless_stream(cluster, model, 0) as stream:
        replica = cluster.replicas[stream.response.headers["x-replica"]]
        chunks = iter(stream)
        assert ANSWER.startswith(
            next(chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content)
        )
        assert replica.metric("ovms_current_graphs") == 1
    wait_until(lambda: replica.metric("ovms_current_graphs") == 0)


def test_killing_a_replica_part_way_costs_only_its_streams_and_stored_responses(cluster, model):
    """Comes last, as the replica stays dead."""
    stored = dict(respond(cluster, opening(model, number)) for number in range(CONVERSATIONS))
    histories = [[{"role": "user", "content": opening(model, number)}] for number in range(CONVERSATIONS)]
    with endless_stream(cluster, model, 0) as stream, ThreadPoolExecutor(CONVERSATIONS) as pool:
        victim = stream.response.headers["x-replica"]
        (survivor,) = cluster.replicas.keys() - {victim}
        # Stopped first, so that it dies with requests that it has not begun to answer. Only those are tried again.
        cluster.replicas[victim].process.send_signal(signal.SIGSTOP)
        replies = [pool.submit(chat, cluster, history) for history in histories]
        wait(replies, 120, FIRST_COMPLETED)
        cluster.replicas[victim].process.kill()
        with pytest.raises(Exception, match=r"(?i)connection"):
            list(stream)
        assert {reply.result() for reply in replies} == {survivor}
    wait_until(lambda: f"{victim} is DOWN" in cluster.front.log)
    assert {chat(cluster, history) for history in histories} == {survivor}
    assert respond(cluster, model.cue("follow-up"), previous_response_id=stored[survivor])[0] == survivor
    with pytest.raises(openai.NotFoundError):
        cluster.front.openai.responses.retrieve(stored[victim])
