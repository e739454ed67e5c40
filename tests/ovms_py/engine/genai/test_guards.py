"""Each way in which the engine's cache is known to change a reply, step by step, against the model without a cache."""

import random
from dataclasses import replace
from functools import cache

import numpy
import pytest

from io_processing.conversation import Conversation, Image, Message
from ovms_py.engine import protocol
from ovms_py.engine.genai.batching.prefix_index import prefix_hashes
from ovms_py.engine.genai.guards import at_admission, at_load
from ovms_py.engine.genai.reference import ReferenceModel
from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.images.picture import decode
from ovms_py.memory import WORKER_BYTES, Memory
from ovms_py.model_files.folder import ModelFolder
from ovms_py.processor import read_processor
from ovms_py.settings import DraftSettings, ModelSettings, SchedulerSettings
from ovms_py.text import prompt_images
from scripts.correctness.differential import DEVICE, ON_DEVICE, TOLERANCE
from scripts.support.tested_models import EXACT
from tests.support.engine import batching, plan_of
from tests.support.miniatures import miniature
from tests.support.pictures import quarters, saved
from tests.support.vision import vision_miniature

STEP_TOKENS = 72
ONE_CORE = EXACT | {"INFERENCE_NUM_THREADS": 1}
PROPERTIES = ONE_CORE if DEVICE == "CPU" else EXACT | ON_DEVICE


class Trial:
    def __init__(self, name, speculation=None, seed=0, **scheduler):
        self.folder = folder = vision_miniature(name) if name == "gemma3" else miniature(name)
        model = ModelSettings(
            name,
            folder,
            device=DEVICE,
            plugin_config=PROPERTIES | ({"prompt_lookup": True} if speculation == "lookup" else {}),
            scheduler=SchedulerSettings(**{"max_num_batched_tokens": STEP_TOKENS} | scheduler),
            draft={"draft": DraftSettings(folder), "poor draft": DraftSettings(miniature("qwen3"))}.get(speculation),
        )
        self.batch = batching(model, 2048)
        self.overruled = [decision.value for decision in plan_of(model).decisions if decision.overrules_user]
        self._graph = ReferenceModel(folder, "CPU", ONE_CORE)
        self._chance = random.Random(seed)

    def text(self, length):
        return self._chance.choices(self._chance.sample(range(300, 20_000), 6), k=length)

    def rows(self, prompt, ids):
        self._graph.reset()
        return self._graph.read([*prompt, *ids[:-1]], last=len(ids))

    def check(self, *tasks):
        """Runs them together, if the back end takes that many, and gives each conversation."""
        most = self.batch.limits.max_running
        replies = [reply for at in range(0, len(tasks), most) for reply in self.batch.complete(tasks[at : at + most])]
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


# The scenarios. Each fails an assertion if the engine's fault gets through.


def follow_ups_start_together(trial, addition=5):
    (past,) = trial.check(ask(trial.text(41)))
    trial.check(*(ask(past + trial.text(addition)) for _ in range(3)))


def a_cancelled_prefill_is_sent_again(trial, steps=1):
    """Gives the steps that the cancellation took."""
    (past,) = trial.check(ask(trial.text(41)))
    prompt = past + trial.text(10 * STEP_TOKENS)
    trial.batch.start(0, ask(prompt, 100))
    for _ in range(steps):
        trial.batch.step()
        trial.batch.report()
    trial.batch.cancel(0)
    steps_to_stop = trial.steps_to_finish()
    trial.check(ask(prompt))
    return steps_to_stop


def a_prompt_has_the_rejected_tokens(trial):
    for length in range(26, 31):
        prompt = trial.text(length)
        (written,) = trial.check(ask(prompt, 12))
        # The model writes the first token itself, and the draft model goes on from there.
        (proposed,) = trial_of("qwen3", None).check(ask(written[: length + 1], 6))
        assert written[:32] != proposed[:32]
        trial.check(ask(proposed + trial.text(3)))


def only_the_two_likeliest_tokens_are_sampled(trial):
    for seed in range(1, 9):
        task = ask(trial.text(20), 12, seed=seed, top_k=2, assistant_confidence_threshold=0.0001 * (seed % 2))
        (reply,) = trial.batch.complete([task])
        likeliest = trial.rows(task.prompt, reply.ids).argsort()[:, -2:]
        assert all(token in pair for token, pair in zip(reply.ids, likeliest, strict=True))


def twins_of_a_cached_prompt_go_their_own_ways(trial, length=40):
    prompt = trial.text(length)
    trial.check(ask(prompt, 1))
    trial.check(ask(prompt, 8), ask(prompt, 8, seed=1), ask(prompt, 8, seed=2))


def one_reply(trial):
    trial.check(ask(trial.text(60), 24))


def prompts_branch_off_a_long_one(trial):
    prompt = trial.text(600)
    trial.check(ask(prompt))
    for length in (72, 144, 256, 257, 288, 512, 513):
        trial.check(ask(prompt[:length] + trial.text(5)))
        trial.check(ask(prompt[:length]))


def a_follow_up_of_a_reply_that_was_evicted_from(trial):
    """Eviction begins after the prefill, so the first token of a reply is exact."""
    prompt = trial.text(100)
    (reply,) = trial.batch.complete([ask(prompt, 200)])
    trial.check(ask([*prompt, *reply.ids], 1))


def long_prompts_start_beside_a_reply(trial):
    trial.check(ask(trial.text(5), 30), *(ask(trial.text(length), 8) for length in (200, 50, 130)))


def an_image_is_longer_than_a_step(trial):
    conversation = Conversation([Message("user", "Look at this.", images=[Image("", "image", 0)])])
    processor = read_processor(ModelSettings("model", trial.folder))
    prompt, images = prompt_images.render(conversation, [decode(saved(quarters(96, 96)))], processor)
    task = replace(ask(prompt.ids), images=images)
    (expected,) = trial_of("gemma3", max_num_batched_tokens=512).batch.complete([task])
    assert trial.batch.complete([task])[0].logprobs == pytest.approx(expected.logprobs, abs=1e-4)


EVICTING = {"cache_eviction_config": {"start_size": 32, "recent_size": 32, "max_cache_size": 128}}
UNSPLIT = {"dynamic_split_fuse": False, "max_num_seqs": 8, "max_num_batched_tokens": 512}
UNCACHED = {"enable_prefix_caching": False}

# guard -> scenario, model and speculation, scheduler settings
FAULTS = {
    at_admission.OneWriterPerBlock: (follow_ups_start_together, ["llama"], {}),
    at_admission.PrefillInOneStep: (a_cancelled_prefill_is_sent_again, ["llama"], {}),
    at_admission.HideDraftTokens: (a_prompt_has_the_rejected_tokens, ["llama", "poor draft"], {}),
    at_admission.ExactDraftSampling: (only_the_two_likeliest_tokens_are_sampled, ["llama", "poor draft"], {}),
    at_admission.EvictStaleState: (twins_of_a_cached_prompt_go_their_own_ways, ["granite-4-h"], {}),
    at_load.no_speculation_with_states: (one_reply, ["granite-4-h", "lookup"], {}),
    at_load.always_cache_states: (one_reply, ["granite-4-h"], UNCACHED),
    at_load.one_state_per_sequence: (prompts_branch_off_a_long_one, ["granite-4-h"], {}),
    at_load.no_caching_with_eviction: (a_follow_up_of_a_reply_that_was_evicted_from, ["llama"], EVICTING | UNSPLIT),
    at_load.unsplit_prefill_with_draft: (long_prompts_start_beside_a_reply, ["llama", "draft"], UNCACHED),
    at_load.unsplit_prefill_with_images: (an_image_is_longer_than_a_step, ["gemma3"], {"max_num_batched_tokens": 32}),
    at_load.always_split_fuse: (twins_of_a_cached_prompt_go_their_own_ways, ["llama"], UNSPLIT),
}
each_guard = pytest.mark.parametrize("guard", [*at_admission.ADMISSION_GUARDS, *at_load.LOAD_GUARDS])


@each_guard
@pytest.mark.slow
def test_with_its_guard_a_fault_does_not_show(guard):
    scenario, setup, scheduler = FAULTS[guard]
    scenario(Trial(*setup, seed=f"with {guard.__name__}", **scheduler))


@pytest.mark.slow
@each_guard
def test_without_its_guard_the_engine_still_has_the_fault(guard):
    """If this fails after an upgrade of the engine, the guard can go."""
    if guard is at_load.always_cache_states and DEVICE != "CPU":
        pytest.skip("this fault shows only on a CPU")
    scenario, setup, scheduler = FAULTS[guard]
    with pytest.raises((AssertionError, RuntimeError)) as raised:
        with pytest.MonkeyPatch.context() as patch:
            for module, table in ((at_admission, "ADMISSION_GUARDS"), (at_load, "LOAD_GUARDS")):
                patch.setattr(module, table, [other for other in getattr(module, table) if other is not guard])
            # Texts of its own, or an uncomputed block could hold the right values from an earlier test.
            trial = Trial(*setup, seed=guard.__name__, **scheduler)
        scenario(trial)
    # Some faults can also fail the step: NaN in an uncomputed block, speculation with a state, and draft sampling.
    assert raised.type is AssertionError or raised.match("isnan|not yet supported|content_length")


@every_setup
@pytest.mark.parametrize("addition", [1, 5, 40, 200])
def test_follow_ups_that_start_together_keep_their_own_words(setup, addition):
    follow_ups_start_together(trial_of(*setup), addition)


@every_setup
@pytest.mark.parametrize("length", [40, 62, 64, 65])
def test_twins_of_a_cached_prompt_go_their_own_ways(setup, length):
    twins_of_a_cached_prompt_go_their_own_ways(trial_of(*setup), length)


@every_setup
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_cancelled_prefill_stops_at_once_and_leaves_nothing_wrong(setup, steps):
    assert a_cancelled_prefill_is_sent_again(trial_of(*setup), steps) <= 2


@every_setup
def test_a_long_prompt_is_prefilled_beside_its_twin_and_a_running_reply(setup):
    trial = trial_of(*setup)
    prompt = trial.text(300)
    trial.check(ask(trial.text(5), 30), ask(prompt), ask(prompt), ask(prompt[:150] + trial.text(150)))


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


@pytest.mark.slow
def test_a_hybrids_conversations_start_together_from_one_checkpoint():
    trial = trial_of("granite-4-h", None)
    system = trial.text(400)
    tasks = [ask(system + trial.text(length), seed=length) for length in (20, 1, 33, 90, 20, 5)]
    trial.check(*tasks)
    pasts = trial.check(*tasks)
    replies = trial.batch.complete([ask(system + trial.text(9)) for _ in range(3)])
    assert DEVICE != "CPU" or min(reply.cached for reply in replies) > 300
    trial.check(*(ask(past + trial.text(3)) for past in pasts))


@pytest.mark.parametrize("name", ["llama", "granite-4-h"])
def test_a_reply_goes_on_while_a_long_prompt_is_read(name):
    trial = trial_of(name, None)
    trial.batch.start(0, ask(trial.text(5), 100))
    trial.batch.step()
    trial.batch.report()
    trial.batch.start(1, ask(trial.text(10 * STEP_TOKENS), 1))
    reported = []
    while 1 not in reported:
        trial.batch.step()
        reported += [job for job, _ in trial.batch.report()]
    trial.batch.cancel(0)
    trial.steps_to_finish()
    assert reported.count(0) >= 10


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


def test_equal_prompts_stay_right_when_less_is_cached_than_the_index_says():
    """The engine then splits the second one's prefill, inside a block that the first is reading."""
    scheduler = SchedulerSettings(max_num_batched_tokens=72)
    settings = ModelSettings("m", miniature("llama"), device="CPU", plugin_config=EXACT, scheduler=scheduler)
    batch, task = batching(settings, 384), Generate(list(range(300, 360)), 4, 0, Sampling(logprobs=True))
    batch.complete([replace(task, prompt=task.prompt[:3], max_tokens=1)])  # whose partial block both are handed
    batch._admission.index.record_blocks(prefix_hashes(task.prompt))
    graph = ReferenceModel(miniature("llama"), "CPU", EXACT)
    for reply in batch.complete([task, task]):
        graph.reset()
        rows = graph.read([*task.prompt, *reply.ids[:-1]], last=len(reply.ids))
        assert reply.logprobs == pytest.approx(rows[range(len(reply.ids)), reply.ids], abs=TOLERANCE)
