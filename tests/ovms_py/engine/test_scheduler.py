from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovms_py.engine.protocol import Cancel, Failure, Generate, Limits, Sampling, Start, Tokens
from ovms_py.engine.scheduler import Job, Scheduler, longest_reply
from ovms_py.errors import Overloaded

LIMITS = Limits("CPU", "batching", max_running=4, cache_tokens=1024)


def job(prompt=10, max_tokens=10, grammar=None, outputs=None, is_limited=True):
    task = Generate(list(range(prompt)), max_tokens, 0, Sampling(max_tokens if is_limited else None), grammar)
    return Job(task, ([] if outputs is None else outputs).append)


def test_a_job_waits_for_cache_and_small_ones_do_not_overtake_it():
    sent = []
    scheduler = Scheduler(LIMITS, 8, sent.append)
    first, large, small = job(500), job(500), job(1)
    for each in (first, large, small):
        scheduler.submit(each)
    assert list(scheduler.waiting) == [large, small]
    scheduler.cancel(first)
    assert [type(message) for message in sent] == [Start, Cancel, Start, Start]


def test_a_cache_that_grows_counts_the_prompt_once_for_each_beam():
    growing = replace(LIMITS, cache_grows=True)
    assert [longest_reply(limits, 400, 4) > 0 for limits in (LIMITS, growing)] == [True, False]
    assert longest_reply(growing, 50, 4) == longest_reply(LIMITS, 50, 4)
    for limits, running in ((LIMITS, 2), (growing, 1)):
        scheduler = Scheduler(limits, 8, lambda message: None)
        scheduler.submit(*(Job(Generate([1] * 150, 5, 0, Sampling(5, best_of=4)), print) for _ in range(2)))
        assert len(scheduler.running) == running


@pytest.mark.parametrize("max_waiting", [0, 1, 3])
def test_the_queue_is_bounded(max_waiting):
    scheduler = Scheduler(LIMITS, max_waiting, lambda message: None)
    for _ in range(LIMITS.max_running + max_waiting):
        scheduler.submit(job())
    with pytest.raises(Overloaded):
        scheduler.submit(job())
    assert len(scheduler.waiting) == max_waiting


@pytest.mark.parametrize(("block", "running"), [(16, 15), (32, 12), (256, 3)])
def test_short_jobs_are_counted_in_whole_blocks(block, running):
    scheduler = Scheduler(replace(LIMITS, max_running=64, block_tokens=block), 99, lambda message: None)
    scheduler.submit(*(job() for _ in range(20)))
    assert len(scheduler.running) == running


def test_a_reply_under_a_grammar_is_never_paused():
    sent = []
    scheduler = Scheduler(LIMITS, 8, sent.append)
    scheduler.submit(job(max_tokens=900, grammar="{}"))
    assert sent[0].task.max_tokens == 900


ROOMY = Limits("CPU", "batching", max_running=64, cache_tokens=8192)


def unlimited(outputs=None):
    return job(max_tokens=2000, grammar="{}", outputs=outputs, is_limited=False)


def test_guided_replies_without_a_limit_run_as_many_at_once_as_others():
    counts = []
    for make in (unlimited, lambda: job(max_tokens=2000, is_limited=False)):
        scheduler = Scheduler(ROOMY, 99, lambda message: None)
        scheduler.submit(*(make() for _ in range(40)))
        counts.append(len(scheduler.running))
    assert counts == [24, 24]


def test_others_pause_for_a_guided_reply_that_grows():
    outputs, scheduler = [], Scheduler(ROOMY, 99, lambda message: None)
    guided = unlimited(outputs)
    scheduler.submit(guided, *(job(max_tokens=2000) for _ in range(30)))
    for written in range(100, 2000, 100):
        scheduler.receive(guided.number, Tokens(range(100)))
        assert guided.reserved > written + 100
        assert sum(each.reserved for each in scheduler.running.values()) <= ROOMY.cache_tokens
    assert not any(output.finish for output in outputs)
    assert len(scheduler.running) + len(scheduler.waiting) == 31


def test_the_longest_guided_reply_ends_when_nothing_else_can_make_room():
    long, short, scheduler = [], [], Scheduler(ROOMY, 99, lambda message: None)
    runaway, other = unlimited(long), unlimited(short)
    scheduler.submit(runaway, other, *(unlimited() for _ in range(22)))
    scheduler.receive(runaway.number, Tokens(range(300)))
    scheduler.receive(other.number, Tokens(range(200)))
    assert [output.finish for output in long + short] == [None, "length", None]
    assert other in scheduler.running.values()


def test_a_background_job_has_no_place_and_gives_way_to_any_other():
    sent, outputs = [], []
    scheduler = Scheduler(replace(LIMITS, max_running=1), 0, sent.append)
    scheduler.run_in_background(background := job(1000, 1, outputs=outputs))
    assert not (scheduler.running or scheduler.waiting)
    scheduler.submit(request := job(500))
    assert sent[1:] == [Cancel(background.number), Start(request.number, request.task)]
    scheduler.receive(background.number, Tokens([1], finish="length"))  # it was on its way
    scheduler.run_in_background(job(outputs=outputs))
    assert [type(output) for output in outputs] == [Overloaded, Overloaded] and len(sent) == 3


def test_a_failure_ends_its_own_job_alone():
    outputs, scheduler = [], Scheduler(LIMITS, 8, lambda message: None)
    failing, other = job(outputs=outputs), job()
    scheduler.submit(failing, other)
    scheduler.receive(failing.number, Failure("no"))
    assert [error.message for error in outputs] == ["no"]
    assert list(scheduler.running.values()) == [other]


@given(st.lists(st.tuples(st.integers(1, 900), st.integers(1, 2000), st.sampled_from([None, "{}"])), max_size=8))
def test_every_job_gets_its_whole_reply_and_the_cache_is_never_overdrawn(requests):
    started, replies = [], []
    scheduler = Scheduler(LIMITS, 99, started.append)
    for prompt, wanted, grammar in requests:
        length, outputs = min(wanted, longest_reply(LIMITS, prompt, 1)), []
        replies.append((list(range(prompt, prompt + length)), outputs))
        scheduler.submit(job(prompt, length, grammar, outputs))
    while started:
        assert sum(len(start.task.prompt) + start.task.max_tokens for start in started) <= LIMITS.cache_tokens
        start = started.pop(0)
        following = start.task.prompt[-1] + 1  # a model that counts on
        scheduler.receive(start.job, Tokens(range(following, following + start.task.max_tokens), finish="length"))
    for expected, outputs in replies:
        assert [token for output in outputs for token in output.ids] == expected
        assert [output.finish for output in outputs] == [None] * (len(outputs) - 1) + ["length"]
