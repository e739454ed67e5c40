"""Each way in which the engine's cache is known to change a reply, step by step, against the plain graph."""

import random
from dataclasses import replace
from functools import cache

import numpy
import pytest

from ovms_py.engine import protocol
from ovms_py.engine.genai.reference import ReferenceModel
from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.memory import WORKER_BYTES, Memory
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import DraftSettings, ModelSettings, SchedulerSettings
from scripts.correctness.differential import TOLERANCE
from scripts.support.tested_models import EXACT
from tests.support.engine import batching, plan_of
from tests.support.miniatures import miniature

STEP_TOKENS = 72
ONE_CORE = EXACT | {"INFERENCE_NUM_THREADS": 1}


class Trial:
    def __init__(self, name, speculation=None, **scheduler):
        folder = miniature(name)
        model = ModelSettings(
            name,
            folder,
            device="CPU",
            plugin_config=ONE_CORE | ({"prompt_lookup": True} if speculation == "lookup" else {}),
            scheduler=SchedulerSettings(**{"max_num_batched_tokens": STEP_TOKENS} | scheduler),
            draft={"draft": DraftSettings(folder), "poor draft": DraftSettings(miniature("qwen3"))}.get(speculation),
        )
        self.batch = batching(model, 2048)
        self.overruled = [choice.value for choice in plan_of(model).choices if choice.overrules_user]
        self._graph = ReferenceModel(folder, "CPU", ONE_CORE)
        self._chance = random.Random(0)

    def text(self, length):
        return self._chance.choices(self._chance.sample(range(300, 20_000), 6), k=length)

    def rows(self, prompt, ids):
        self._graph.reset()
        return self._graph.read([*prompt, *ids[:-1]], last=len(ids))

    def check(self, *tasks):
        """Runs them together, and gives each conversation."""
        replies = self.batch.complete(tasks)
        for task, reply in zip(tasks, replies, strict=True):
            expected = self.rows(task.prompt, reply.ids)[numpy.arange(len(reply.ids)), reply.ids]
            assert len(reply.ids) == task.max_tokens
            assert reply.logprobs == pytest.approx(expected, abs=TOLERANCE)
        return [[*task.prompt, *reply.ids] for task, reply in zip(tasks, replies, strict=True)]

    def steps_to_finish(self):
        steps = 0
        while self.batch.has_jobs:
            self.batch.step()
            self.batch.report()
            steps += 1
        return steps


trial_of = cache(Trial)
SPECULATING = [("llama", "lookup"), ("llama", "draft"), ("llama", "poor draft")]
every_setup = pytest.mark.parametrize("setup", [("llama", None), *SPECULATING, ("granite-4-h", None)], ids=str)


def ask(prompt, tokens=4, seed=None, **sampling):
    return Generate(prompt, tokens, seed or 0, Sampling(logprobs=True, temperature=1 if seed else 0, **sampling))


@every_setup
@pytest.mark.parametrize("addition", [1, 5, 40, 200])
def test_follow_ups_that_start_together_keep_their_own_words(setup, addition):
    trial = trial_of(*setup)
    (past,) = trial.check(ask(trial.text(41)))
    trial.check(*(ask(past + trial.text(addition)) for _ in range(3)))


@every_setup
@pytest.mark.parametrize("length", [40, 62, 64, 65])
def test_twins_of_a_cached_prompt_go_their_own_ways(setup, length):
    trial = trial_of(*setup)
    prompt = trial.text(length)
    trial.check(ask(prompt, 1))
    trial.check(ask(prompt, 8), ask(prompt, 8, seed=1), ask(prompt, 8, seed=2))


@every_setup
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_cancelled_prefill_stops_at_once_and_leaves_nothing_wrong(setup, steps):
    trial = trial_of(*setup)
    (past,) = trial.check(ask(trial.text(41)))
    prompt = past + trial.text(10 * STEP_TOKENS)
    trial.batch.start(0, ask(prompt, 100))
    for _ in range(steps):
        trial.batch.step()
        trial.batch.report()
    trial.batch.cancel(0)
    assert trial.steps_to_finish() <= 2
    trial.check(ask(prompt))


@every_setup
def test_a_long_prompt_is_read_beside_its_twin_and_a_running_reply(setup):
    trial = trial_of(*setup)
    prompt = trial.text(300)
    trial.check(ask(trial.text(5), 30), ask(prompt), ask(prompt), ask(prompt[:150] + trial.text(150)))


@pytest.mark.parametrize("length", range(27, 32))
def test_a_prompt_that_has_the_rejected_tokens_does_not_get_their_block(length):
    trial, draft = trial_of("llama", "poor draft"), trial_of("qwen3", None)
    prompt = trial.text(length)
    (proposed,) = draft.check(ask(prompt, 5))
    (written,) = trial.check(ask(prompt, 12))
    assert written[:32] != proposed[:32]
    trial.check(ask(proposed + trial.text(3)))


@pytest.mark.parametrize("setup", SPECULATING, ids=str)
@pytest.mark.parametrize("length", [5, 29, 100])
def test_a_penalised_reply_beside_speculating_ones_is_the_plain_pipelines(setup, length):
    trial, plain = trial_of(*setup), trial_of("llama", None)
    prompt = trial.text(length)
    penalised = ask(prompt, 12, repetition_penalty=0.3)  # above 1, it would not sway a model that never repeats
    (expected,) = plain.batch.complete([penalised])
    replies = trial.batch.complete([ask(prompt, 12), penalised, penalised])
    assert replies[0].ids != expected.ids
    assert [(reply.ids, reply.finish) for reply in replies[1:]] == [(expected.ids, "length")] * 2
    (stopped,) = trial.batch.complete([ask(prompt, 12, repetition_penalty=0.3, stop_token_ids=expected.ids[2:3])])
    assert (stopped.ids, stopped.finish) == (expected.ids[: expected.ids.index(expected.ids[2]) + 1], "stop")

    # What the penalised reply has left in the cache is right, for its own words and for those that a draft proposed.
    (proposed,) = trial_of("qwen3", None).check(ask(prompt, 5))
    trial.check(*(ask(start + trial.text(3)) for start in (proposed, proposed[: length + 1], prompt + expected.ids)))


@pytest.mark.parametrize("name", ["llama", "granite-4-h"])
@pytest.mark.parametrize("length", [1, 20, 200])
def test_a_salt_changes_no_reply(name, length):
    trial = trial_of(name, None)
    prompt, salts = trial.text(length), ("", "a", "b", "c")
    pasts = trial.check(*(ask(prompt, cache_salt=salt) for salt in salts))
    trial.check(*(ask(past + trial.text(3), cache_salt=salt) for past, salt in zip(pasts, salts, strict=True)))


def test_a_follow_up_of_a_beam_search():
    trial = trial_of("llama", None)
    (past,) = trial.check(ask(trial.text(41), best_of=3))
    trial.check(ask(past + trial.text(9)), ask(past + trial.text(9)))


def test_a_cached_conversation_resumes_in_one_step():
    trial = trial_of("llama", None)
    (past,) = trial.check(ask(trial.text(10 * STEP_TOKENS)))
    trial.batch.start(0, ask(past + trial.text(20), 1))
    assert trial.steps_to_finish() == 1


def test_samples_follow_the_model_and_not_its_draft():
    trial = trial_of("llama", "poor draft")
    for seed in range(1, 9):
        task = ask(trial.text(20), 12, seed=seed, top_k=2, assistant_confidence_threshold=0.0001 * (seed % 2))
        (reply,) = trial.batch.complete([task])
        likeliest = trial.rows(task.prompt, reply.ids).argsort()[:, -2:]
        assert all(token in pair for token, pair in zip(reply.ids, likeliest, strict=True))


def test_without_the_cache_a_draft_takes_one_job_at_a_time():
    trial = Trial("llama", "draft", enable_prefix_caching=False)
    assert (trial.batch.limits.max_running, trial.overruled) == (1, ["one request at a time"])


def test_a_hybrid_model_runs_without_lookup_and_keeps_its_state_with_the_cache_off():
    trial = Trial("granite-4-h", "lookup", enable_prefix_caching=False)
    assert trial.overruled == ["without prompt lookup"]
    assert (trial.batch.limits.speculation, trial.batch.limits.cache_tokens) == (None, 4 * 2048)
    trial.check(ask(trial.text(20), 8))


def test_a_hybrid_models_states_are_budgeted(monkeypatch):
    folder = miniature("granite-4-h")
    # One attention layer of two heads of 16, and one Mamba layer with its convolution.
    token_bytes, state_bytes = 4 * 2 * 2 * 16, 4 * (8 * 16 * 16 + 160 * 4)
    budget = 64 * state_bytes
    free = 2 * budget + ModelFolder(folder).weights_bytes + WORKER_BYTES
    monkeypatch.setattr(protocol, "host_memory", lambda: Memory(free, free))
    trial = Trial("granite-4-h")
    limits = trial.batch.limits
    assert (limits.max_running, limits.max_beams) == (32, 32)
    assert limits.cache_tokens * token_bytes == budget - 32 * state_bytes

    exact = ModelSettings("model", folder, device="CPU", plugin_config={"KV_CACHE_PRECISION": "f32"})
    given = plan_of(replace(exact, scheduler=SchedulerSettings(cache_size=1)), 2048).batching.kv_cache
    assert given.blocks * given.block_tokens * token_bytes + given.states * state_bytes == 2**30
