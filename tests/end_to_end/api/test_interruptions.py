"""Silence, a full queue, clients that leave, and a worker that dies under a stream."""

import http.client
import json
from contextlib import ExitStack, closing, contextmanager

import anthropic
import openai
import openai.types.responses
import psutil
import pytest

from scripts.support.launcher import MODEL, serve_model
from scripts.support.processes import wait_until
from tests.end_to_end.api.protocols import post, read_events, strictly, user

ENDLESS = {"model": MODEL, "ignore_eos": True, "max_tokens": 100_000}
ROUTES = {
    "chat/completions": {"messages": user("Hi")},
    "completions": {"prompt": "Hi"},
    "responses": {"input": "Hi"},
    "messages": {"messages": user("Hi")},
}


@pytest.fixture(scope="module")
def narrow(play):
    """Runs one request at a time, and lets one wait."""
    with serve_model(play.folder, "--metrics_enable", "--max_num_seqs", 1, "--max_queue_size", 1) as server:
        yield server


@contextmanager
def sent(server, route, **fields):
    """A request whose client leaves when the block ends."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request("POST", f"/v1/{route}", json.dumps(ENDLESS | ROUTES[route] | fields))
        yield connection


@contextmanager
def frozen(server):
    worker = psutil.Process(server.workers()[-1])
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def wait_for_load(server, running, waiting):
    names = ("ovms_requests_running", "ovms_requests_waiting")
    wait_until(lambda: tuple(map(server.metric, names)) == (running, waiting), 30)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_client_that_leaves_is_dropped_from_the_queue_and_from_the_engine(narrow, route, stream):
    with sent(narrow, route, stream=stream):
        wait_for_load(narrow, 1, 0)
        with sent(narrow, route, stream=stream):
            wait_for_load(narrow, 1, 1)
        wait_for_load(narrow, 1, 0)
    wait_for_load(narrow, 0, 0)
    assert narrow.metric("ovms_graph_request_latency_us_count") == 0  # none ran to its end
    assert "Traceback" not in narrow.log


@pytest.mark.parametrize("stream", [False, True])
def test_and_before_its_first_token_with_all_its_prompts(server, stream):
    with frozen(server):
        with sent(server, "completions", prompt=["a", "b", "c"], max_tokens=1000, stream=stream):
            wait_until(lambda: server.metric("ovms_current_graphs") == 3, 30)
        wait_until(lambda: server.metric("ovms_current_graphs") == 0, 30)
    wait_for_load(server, 0, 0)


def test_a_client_that_leaves_in_the_middle_of_its_body_is_no_error(narrow):
    with closing(http.client.HTTPConnection("127.0.0.1", narrow.port)) as connection:
        connection.request("POST", "/v1/completions", b"{", {"Content-Length": "100"})
    assert narrow.answers() and narrow.answers() and "Traceback" not in narrow.log


def test_a_full_queue_says_when_to_come_back(narrow):
    with sent(narrow, "completions"), sent(narrow, "completions"):
        wait_for_load(narrow, 1, 1)
        for route, body in ROUTES.items():
            response = post(narrow, route, stream=True, **body)
            assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
            assert int(response.headers["retry-after"]) > 0
    wait_for_load(narrow, 0, 0)


def test_silence_is_filled_with_comments_and_no_early_chunk(server, play):
    with ExitStack() as stack:
        with frozen(server):
            body = {"model": MODEL, "messages": play.messages("text"), "stream": True}
            lines = stack.enter_context(server.http.stream("POST", "/v1/chat/completions", json=body)).iter_lines()
            assert next(lines) == ": keep-alive"
        assert read_events(lines)[-2]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.filterwarnings("ignore:deprecated")  # as the SDK calls text completions
def test_a_worker_that_dies_ends_each_stream_with_an_error_event(play):
    extra = {"model": MODEL, "stream": True, "extra_body": ENDLESS}
    with serve_model(play.folder) as server, sent(server, "responses", stream=True) as raw:
        raw_response = raw.getresponse()
        psutil.Process(server.workers()[-1]).suspend()
        messages = anthropic.Anthropic(base_url=server.url, api_key="unused").messages
        streams = [
            server.openai.chat.completions.create(messages=user("Hi"), **extra),
            server.openai.completions.create(prompt=["a", "b"], **extra | {"extra_body": {"max_tokens": 9}}),
            server.openai.responses.create(input="Hi", **extra),
            messages.create(messages=user("Hi"), max_tokens=9, **extra),
        ]
        psutil.Process(server.workers()[-1]).kill()
        for stream in streams:
            with pytest.raises((openai.APIError, anthropic.APIStatusError), match="worker"):
                list(stream)
        *_, error, failed, _ = read_events(raw_response.read().decode().splitlines())
    assert error.pop("error")["message"] == failed["response"]["error"]["message"]
    assert strictly(openai.types.responses.ResponseStreamEvent, error)["type"] == "error"
    assert strictly(openai.types.responses.ResponseStreamEvent, failed)["response"]["status"] == "failed"
