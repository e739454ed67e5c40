"""Requests that compete for a small cache and a short queue, and clients that leave or stop reading."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from scripts.support import playback
from scripts.support.launcher import serve_model
from scripts.support.processes import wait_until
from tests.support.chat import ENDLESS, post_chat, reply_to, stream_chat, streamed_text, unread_chat

pytestmark = pytest.mark.slow

COUNTS = {f"from {start}": " ".join(map(str, range(start, start + 40))) for start in (100, 200, 300)}


@pytest.fixture(scope="module")
def cramped():
    """A context of 320 tokens, and so a cache of 1,280."""
    model = playback.build(COUNTS, context=320)
    with serve_model(model.folder, "--metrics_enable") as server:
        yield server, model


@pytest.fixture(scope="module", params=["LM_CB", "LM"])
def one_at_a_time(request):
    model = playback.build({"greeting": "Hello."})
    flags = ["--pipeline_type", request.param, "--max_num_seqs", 1, "--max_queue_size", 2, "--metrics_enable"]
    with serve_model(model.folder, *flags) as server:
        yield server, model.cue("greeting")


def wait_for(server, running, waiting):
    wait_until(
        lambda: [server.metric(f"ovms_requests_{kind}") for kind in ("running", "waiting")] == [running, waiting]
    )


def test_requests_that_compete_for_the_cache_all_get_whole_replies(cramped):
    server, model = cramped

    def ask(number):
        name = list(COUNTS)[number % len(COUNTS)]
        text = f"{number} " + "word " * (number * 7 % 120) + model.cue(name)
        if number % 4:
            return reply_to(server, text) == COUNTS[name]
        with stream_chat(server, text) as events:  # and leave: cancelling with a full cache must harm nobody
            return COUNTS[name].startswith(streamed_text([next(events), next(events)]))

    with ThreadPoolExecutor(24) as pool:
        assert all(pool.map(ask, range(48)))
    assert len(server.workers()) == 1


def test_a_prompt_that_can_never_fit_gets_the_numbers(cramped):
    response = post_chat(cramped[0], "word " * 400, stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "maximum context length is 320" in error["message"]
    assert "prompt is too long: 408 tokens > 319" in error["message"]


def test_more_beams_than_a_step_holds_are_refused():
    model = playback.build(COUNTS, context=320)
    with serve_model(model.folder, "--max_num_batched_tokens", 8) as server:
        response = post_chat(server, "word", best_of=9, max_tokens=2)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "best_of")


@pytest.mark.parametrize("max_tokens", [None, 64_000])
def test_a_reply_that_fills_the_context_is_cut(cramped, max_tokens):
    reply = post_chat(cramped[0], "word " * 100, **ENDLESS | {"max_tokens": max_tokens}).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 320)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_and_leaving_frees_every_place(one_at_a_time, stream):
    server, cue = one_at_a_time
    with unread_chat(server, cue, stream=stream, **ENDLESS):
        wait_for(server, running=1, waiting=0)
        with ExitStack() as queued:
            for _ in range(2):
                queued.enter_context(unread_chat(server, cue, stream=stream))
            wait_for(server, running=1, waiting=2)
            refusal = post_chat(server, cue, stream=stream)
            assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
        wait_for(server, running=1, waiting=0)
    assert reply_to(server, cue) == "Hello."
    assert server.metric("ovms_generated_tokens_total") < 100_000  # the endless reply would have had more


def test_a_client_that_reads_nothing_holds_no_place(one_at_a_time):
    server, cue = one_at_a_time
    before = server.metric("ovms_generated_tokens_total")
    with unread_chat(server, cue, stream=True, max_tokens=1500, **ENDLESS):
        wait_until(lambda: server.metric("ovms_generated_tokens_total") == before + 1500)
        assert reply_to(server, cue) == "Hello."
        assert server.metric("ovms_current_graphs") >= 1, "the unread reply fitted the buffers"


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_cancels_a_prefill(batching_server, stream):
    usage = []

    def cache_is_in_use():
        usage.append(batching_server.metric("ovms_kv_cache_usage_ratio"))
        return usage[-1] > 0

    wait_until(lambda: not cache_is_in_use())
    with unread_chat(batching_server, f"{stream} " * 8000, stream=stream, max_tokens=1):
        wait_until(cache_is_in_use)
    wait_until(lambda: not cache_is_in_use())
    assert max(usage) < 0.1  # the whole prompt takes a quarter of the cache


def test_concurrent_requests_share_steps(batching_server):
    with stream_chat(batching_server, "Tell a story.", ignore_eos=True, max_tokens=4000) as long_reply:
        next(long_reply)
        assert reply_to(batching_server, "Say hello.", max_tokens=3)
        assert batching_server.metric("ovms_requests_running") == 1
