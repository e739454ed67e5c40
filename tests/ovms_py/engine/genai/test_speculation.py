"""Draft tokens on real weights: they save steps, and change neither a reply nor the odds of a sampled one."""

from collections import Counter
from dataclasses import replace

import numpy
import pytest

from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.reference import ReferenceModel
from ovms_py.engine.genai.rewrites import draft_hook
from ovms_py.engine.genai.rewrites.logits_hook import LogitsHook, observed_by
from ovms_py.engine.genai.speculation import proposer, restarting
from ovms_py.engine.protocol import Generate, Sampling
from ovms_py.processor import read_processor
from ovms_py.settings import ModelSettings
from scripts.correctness.differential import DEVICE, ON_DEVICE, TOLERANCE
from scripts.support.tested_models import EXACT, pulled
from tests.support.engine import batching

ONE_CORE = EXACT | {"INFERENCE_NUM_THREADS": 1}
SENTENCE = "Nadia keeps {} behind the old mill, and sells what they give her in the square on market days.\n"
GREEDY = Sampling(temperature=0, logprobs=True)


class Engine:
    def __init__(self, folder, **properties):
        properties = (ONE_CORE if DEVICE == "CPU" else EXACT | ON_DEVICE) | properties
        settings = ModelSettings("m", folder, device=DEVICE, plugin_config=properties, enable_draft_tokens=True)
        self.batch, self.graph = batching(settings, 1024), ReferenceModel(folder, "CPU", ONE_CORE)
        self.encode = read_processor(settings).vocabulary.encode

    def copying(self, animals, tokens=40, **sampling):
        """A task that no other test has left in the cache."""
        return Generate(self.encode(SENTENCE.format(animals) * 3), tokens, 0, replace(GREEDY, **sampling))

    def run(self, task):
        """The reply, which must be the reference's, and how many turns of the loop computed anything."""
        self.batch.start(0, task)
        outputs, turns, changes = [], 0, []
        while self.batch.has_jobs:
            with observed_by(lambda _: changes.append(draft_hook.DraftHook.change)):
                self.batch.step()
            outputs += [output for _, output in self.batch.report()]
            turns += 1
        turns -= sum(change.replayed is not None for change in changes if change)
        ids = [token for output in outputs for token in output.ids]
        self.graph.reset()
        rows = self.graph.read([*task.prompt, *ids[:-1]], last=len(ids))
        expected = rows[numpy.arange(len(ids)), ids]
        assert [each for output in outputs for each in output.logprobs] == pytest.approx(expected, abs=TOLERANCE)
        if not (task.sampling.temperature or task.sampling.has_penalty or task.grammar or task.sampling.logit_bias):
            assert expected == pytest.approx(rows.max(-1), abs=TOLERANCE)
        assert [output.finish for output in outputs[:-1]] == [None] * (len(outputs) - 1)
        return ids, turns, outputs[-1].finish


@pytest.fixture(scope="module")
def widener():
    if DEVICE != "CPU":
        pytest.skip("only a CPU widens a step")
    return Engine(pulled("small"))


@pytest.fixture(scope="module")
def restarter():
    return Engine(pulled("small"), logits_hook=False)


@pytest.fixture(params=["widener", pytest.param("restarter", marks=pytest.mark.slow)])
def engine(request):
    return request.getfixturevalue(request.param)


def test_a_copy_takes_few_steps_and_ends_at_its_limit(engine):
    ids, turns, finish = engine.run(engine.copying("bees"))
    assert (len(ids), finish) == (40, "length")
    assert turns < 12


def test_a_salted_reply_has_drafts_too(engine):
    _, turns, _ = engine.run(engine.copying("bees", cache_salt="a"))
    assert turns < 12


@pytest.mark.slow
def test_no_draft_is_verified_in_a_block_with_salted_tokens(restarter):
    prompt = restarter.encode("The days of the week are Monday, Tuesday,")
    outline = [restarter.encode(" Wednesday, Thursday, Friday,")]
    task = Generate(prompt, 6, 0, replace(GREEDY, cache_salt="a"), outlines=[outline])
    assert restarter.run(task) == (outline[0], 6, "length")


def test_a_reply_that_is_in_the_cache_is_written_again(engine):
    task = engine.copying("goats", 50)
    assert engine.run(task)[0] == engine.run(task)[0]


def test_an_end_token_inside_a_draft_ends_the_reply(engine):
    (comma,) = engine.encode(",")
    ids, turns, finish = engine.run(engine.copying("hens", stop_token_ids=[comma]))
    assert (ids.index(comma), finish) == (len(ids) - 1, "stop")
    assert turns < len(ids)


def test_an_outline_is_kept_up_to_its_first_wrong_token(engine):
    prompt = engine.encode("The days of the week are Monday, Tuesday,")
    outline = [engine.encode(" Wednesday, Thursday, Friday, teatime, Sunday")]
    ids, turns, _ = engine.run(Generate(prompt, 9, 0, GREEDY, outlines=[outline]))
    assert ids[:5] == outline[0][:5]
    assert turns < 6


def test_a_value_and_the_frame_after_it_take_few_steps(engine):
    prompt = engine.encode("The alphabet: A B C D E F G H I")
    outline = [engine.encode(" J K L"), engine.encode(" P Q R")]
    value = engine.encode(" M N O")
    expected = [*outline[0], *value, *outline[1]]
    ids, turns, _ = engine.run(
        Generate(prompt, len(expected) + 1, 0, GREEDY, outlines=[outline], likely_values=[value])
    )
    assert ids[:-1] == expected and turns < 5


def test_a_short_draft_is_not_worth_verifying_in_a_long_context(engine, monkeypatch):
    monkeypatch.setattr(proposer, "_CONTEXT_PER_STEP", 1)
    prompt = engine.encode("The months of the year are January, February,")
    outline = [engine.encode(", April, May,")]
    ids, turns, _ = engine.run(Generate(prompt, 6, 0, GREEDY, outlines=[outline]))
    assert (ids[1:], turns) == (outline[0], 6)


def test_the_next_turn_finds_a_speculated_reply_in_the_cache(engine):
    task = engine.copying("geese", 64)
    follow_up = replace(task, prompt=[*task.prompt, *engine.run(task)[0], 500], max_tokens=1)
    (reply,) = engine.batch.complete([follow_up])
    assert reply.cached > len(task.prompt) + 32
    engine.run(follow_up)


@pytest.mark.parametrize(
    ("animals", "sampling"), [("cows", {"temperature": 0.5, "seed": 1}), ("ducks", {"presence_penalty": 0.1})]
)
@pytest.mark.slow
def test_what_a_restart_would_lose_is_written_token_by_token(restarter, animals, sampling):
    ids, turns, _ = restarter.run(restarter.copying(animals, 8, **sampling))
    assert turns == len(ids)


SHOUTED = '{"type": "structural_tag", "format": {"type": "regex", "pattern": "[^m]*MILL[^m]*"}}'


@pytest.mark.parametrize(
    ("grammar", "sampling"),
    [
        (SHOUTED, {"stop_token_ids": [2]}),
        (None, {"repetition_penalty": 1.03}),
        (None, {"presence_penalty": 0.3, "frequency_penalty": 0.2}),
        (None, {"temperature": 1.1, "seed": 0, "top_k": 5}),
        (None, {"logit_bias": {28: -100}, "top_logprobs": 2}),
    ],
    ids=["grammar", "repetition", "presence", "seed", "bias"],
)
def test_the_sampler_does_as_it_would_without_drafts(widener, grammar, sampling):
    task = replace(widener.copying("owls", 24, **sampling), grammar=grammar)
    ids, turns, _ = widener.run(task)
    in_company, _ = widener.batch.complete([task, widener.copying("bats", 32)])
    assert ids == in_company.ids and turns < 16
    assert not grammar or widener.encode(" mill")[0] not in ids  # which the draft has


def test_a_reply_that_others_join_and_leave_stays_right():
    """In 8 bits, a step rounds the keys of its block anew, which spoils those of a draft beyond it."""
    engine = Engine(pulled("small"), KV_CACHE_PRECISION="u8")
    task, batch = engine.copying("mice", 40), engine.batch
    batch.start(0, task)
    outputs = []
    for step in range(48):
        if step % 5 == 3:
            batch.start(step, Generate([500 + step], 1, 0, GREEDY))
        batch.step()
        outputs += [output for job, output in batch.report() if job == 0]
    ids = [token for output in outputs for token in output.ids]
    rows = engine.graph.read([*task.prompt, *ids[:-1]], last=40)
    logprobs = [each for output in outputs for each in output.logprobs]
    assert logprobs == pytest.approx(rows[numpy.arange(40), ids], abs=0.1)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "CPU", reason="only a CPU widens a step")
def test_a_graph_that_fails_on_a_replayed_step_gets_its_drafts_by_restarts(monkeypatch):
    monkeypatch.setattr(draft_hook.op, "gather", lambda attention, *_: attention.get_node())
    engine = Engine(pulled("small"))
    assert engine.run(engine.copying("bees"))[1] < 12
    assert engine.run(engine.copying("cats", 8, presence_penalty=0.1))[1] == 8


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "CPU", reason="only a CPU has the hook that shows it")
@pytest.mark.parametrize(
    ("repeats", "fault"),
    [
        # Only the hook stays away: after a real failure, the engine reads the draft's rows past the end of its logits.
        (3, (LogitsHook, "evaluate", lambda *_: True)),
        (1, (draft_hook, "_changed", lambda *_: 1 / 0)),
    ],
    ids=["with a draft", "without"],
)
def test_a_hidden_failure_is_noticed_where_drafts_go_by_restarts(monkeypatch, repeats, fault):
    monkeypatch.setattr(Batching, "_widening_works", lambda _: False)
    engine = Engine(pulled("small"))
    engine.batch.start(0, Generate(engine.encode(SENTENCE.format("bees") * repeats), 20, 0, GREEDY))
    engine.batch.step()
    engine.batch.report()
    monkeypatch.setattr(*fault)
    with pytest.raises(RuntimeError, match="A step failed inside"):
        engine.batch.step()


def test_naming_prompt_lookup_turns_drafts_off():
    engine = Engine(pulled("small"), prompt_lookup=False)
    ids, turns, _ = engine.run(engine.copying("bees", 12))
    assert turns == len(ids)


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 1}, {"temperature": 0.8, "top_k": 40}, {"temperature": 0.9, "top_p": 0.95, "min_p": 0.01}],
    ids=str,
)
@pytest.mark.slow
def test_a_certain_token_is_the_one_that_the_engine_draws_with_that_seed(restarter, sampling):
    """This is what keeps a sampled reply's odds: a draft stands only where it makes no difference."""
    text = restarter.encode(SENTENCE.format("sheep") * 2)
    restarter.graph.reset()
    rows = restarter.graph.read(text, last=len(text))
    at = int(abs(numpy.exp(rows.max(-1)) - 0.75).argmin())
    prompt, best, logprob = text[: at + 1], int(rows[at].argmax()), float(rows[at].max())
    tasks = [Generate(prompt, 1, seed, Sampling(**sampling)) for seed in range(60)]
    seen = Counter(
        (bool(restarting.count_accepted(task, [logprob])), reply.ids == [best])
        for task, reply in zip(tasks, restarter.batch.complete(tasks), strict=True)
    )
    assert seen[True, False] == 0
    assert seen[True, True] > 10
    assert seen[False, False] > 2
