"""What the hook on the logits gives each of many sequences, against transformers."""

import os
import random
import shutil
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy
import pytest

from ovms_py.engine.genai.batching import admission, rows
from ovms_py.engine.genai.loading import load_backend
from ovms_py.engine.genai.rewrites import logits_hook, store
from ovms_py.engine.protocol import Failure, Generate, Load, Sampling
from ovms_py.settings import ModelSettings, SchedulerSettings
from scripts.correctness.differential import TOLERANCE
from scripts.support.tested_models import EXACT
from tests.support.engine import batching, plan_of
from tests.support.miniatures import miniature, miniature_source

ONE_CORE = EXACT | {"INFERENCE_NUM_THREADS": 1}
HOOKED = {("top_logprobs",), ("logit_bias",), ("prompt_logprobs",)}
SETUPS = {
    "default": ("llama", {}),
    "no prefix cache": ("llama", {"enable_prefix_caching": False}),
    "no split-fuse": (
        "llama",
        {"enable_prefix_caching": False, "dynamic_split_fuse": False, "max_num_batched_tokens": 256},
    ),
    "hybrid": ("granite-4-h", {}),
}
slow = pytest.mark.slow
every_setup = pytest.mark.parametrize(
    "setup", [name if name == "default" else pytest.param(name, marks=slow) for name in SETUPS]
)


class Trial:
    def __init__(self, setup):
        import transformers

        name, scheduler = SETUPS[setup]
        scheduler = SchedulerSettings(**{"max_num_batched_tokens": 72} | scheduler)
        settings = ModelSettings(name, miniature(name), device="CPU", plugin_config=ONE_CORE, scheduler=scheduler)
        self.batch = batching(settings, 2048)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(miniature_source(name)).requires_grad_(False)
        self._chance = random.Random(0)

    def text(self, length):
        return self._chance.choices(range(300, 20_000), k=length)

    def rows(self, ids):
        import torch

        return self._model(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()

    def check(self, *tasks):
        replies = self.batch.complete(tasks)
        for task, reply in zip(tasks, replies, strict=True):
            self.compare(task, reply)
        return replies

    def compare(self, task, reply):
        sampling, expected = task.sampling, self.rows([*task.prompt, *reply.ids])
        of_prompt, of_reply = expected[: len(task.prompt) - 1], expected[len(task.prompt) - 1 : -1]
        assert len(reply.ids) == task.max_tokens and reply.finish == "length"
        if not (sampling.temperature or sampling.best_of > 1 or sampling.has_penalty or task.grammar):
            biased = of_reply.copy()
            biased[:, list(sampling.logit_bias)] += list(sampling.logit_bias.values())
            assert reply.ids == biased.argmax(-1).tolist()
        scored = []
        if sampling.logprobs:
            tops = reply.top_logprobs or [()] * len(reply.ids)
            scored += zip(of_reply, reply.ids, zip(reply.logprobs, tops, strict=True), strict=True)
        if sampling.prompt_logprobs:
            scored += zip(of_prompt, task.prompt[1:], reply.prompt_logprobs, strict=True)
        for row, token, (logprob, top) in scored:
            values = [value for _, value in top]
            assert logprob == pytest.approx(row[token], abs=TOLERANCE)
            assert values == pytest.approx(row[[other for other, _ in top]], abs=TOLERANCE)
            assert values == pytest.approx(numpy.sort(row)[::-1][: sampling.top_logprobs], abs=TOLERANCE)


trial_of = cache(Trial)


def ask(prompt, tokens=4, **sampling):
    return Generate(prompt, tokens, 1, Sampling(**{"logprobs": True} | sampling))


def score(prompt, tokens=0, **sampling):
    return ask(prompt, tokens, prompt_logprobs=True, top_logprobs=2, **sampling)


@every_setup
def test_each_sequence_gets_its_own_rows(setup):
    trial = trial_of(setup)
    shared = trial.text(40)
    for _ in ("cold", "cached"):
        twins = [ask(shared, 6, logit_bias={token: 100}, top_logprobs=3) for token in (7, 8)]
        first, second, *_ = trial.check(
            *twins,
            ask(shared, 9, best_of=3, logprobs=False),
            ask(shared, 6),
            ask(trial.text(170), top_logprobs=20, temperature=1),
            score(trial.text(41), 3),
            ask(shared, 5, top_logprobs=1, cache_salt="salt"),
            ask(shared[:1], 12, logit_bias={9: 3.5, 10: -100}, logprobs=False),
            score(shared),
        )
        assert (first.ids, second.ids) == ([7] * 6, [8] * 6)


@every_setup
def test_a_prompt_is_scored_whole_whatever_the_cache_holds(setup):
    trial = trial_of(setup)
    prompt = trial.text(70)
    trial.check(ask(prompt), ask(prompt[:1], 1, cache_salt="leaves the first token as a scored prompt has it"))
    trial.check(*(score(prompt[:length], tokens) for length, tokens in ((70, 0), (1, 0), (1, 2), (2, 1), (32, 2))))
    trial.check(score(prompt, 2), score(prompt, 2, repetition_penalty=1.5), score(prompt[:33], cache_salt="salt"))


@pytest.mark.parametrize("setup", ["default", pytest.param("hybrid", marks=slow)])
def test_a_long_prompt_is_scored_a_few_rows_at_a_time_and_read_once(setup, monkeypatch):
    trial, hand_out = trial_of(setup), mock.Mock(wraps=rows._hand_out)
    monkeypatch.setattr(admission, "_ECHOED_LOGITS", 32 * 49152)
    monkeypatch.setattr(rows, "_hand_out", hand_out)
    trial.check(score(trial.text(150)))
    assert [len(call.args[0].logits) for call in hand_out.call_args_list] == [32, 32, 32, 32, 22]


def test_a_bias_steers_sampling_beams_and_a_grammar():
    trial = trial_of("default")
    prompt, tokenizer = trial.text(9), trial.batch.pipeline.get_tokenizer()
    digits = '{"type": "structural_tag", "format": {"type": "regex", "pattern": "[0-9]{9}"}}'
    seven, word = (tokenizer.get_vocab()[piece] for piece in (b"7", b"the"))
    guided = ask(prompt, logit_bias={seven: 50, word: 100}, top_logprobs=2, stop_token_ids=(2,))
    replies = trial.check(
        ask(prompt, logit_bias={seven: 100}, temperature=0.001),
        ask(prompt, logit_bias={seven: 100}, temperature=1, top_k=5, top_p=0.5),
        ask(prompt, logit_bias={seven: 100}, best_of=2, logprobs=False),
        replace(guided, grammar=digits),
    )
    assert [reply.ids for reply in replies] == [[seven] * 4] * 4


def test_a_reply_with_draft_tokens_gets_its_rows():
    trial = trial_of("default")
    prompt = [7, 8, 9] * 8
    trial.check(ask(prompt, 12, logit_bias={7: 100}, top_logprobs=2))


def test_a_reply_that_goes_on_does_not_score_its_prompt_again():
    task = score([1, 2, 3], 5)
    assert task.continued([]) == task and not task.continued([4]).sampling.prompt_logprobs


@pytest.mark.parametrize("name", ["_fits", "_hand_out"], ids=["no owner", "no rows"])
def test_a_fault_fails_only_the_jobs_that_needed_their_rows(monkeypatch, name):
    trial = trial_of("default")
    tasks = [ask(trial.text(5), 1), ask(trial.text(5), logit_bias={7: 100}), score(trial.text(5))]
    outputs = []
    with monkeypatch.context() as patch:
        patch.setattr(rows, name, lambda *_: False)
        for job, task in enumerate(tasks):
            trial.batch.start(job, task)
        while trial.batch.has_jobs:
            trial.batch.step()
            outputs += trial.batch.report()
    assert sorted((job, isinstance(output, Failure)) for job, output in outputs) == [(0, False), (1, True), (2, True)]
    trial.compare(tasks[0], dict(outputs)[0])
    trial.check(*tasks)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"pipeline_type": "LM"}, "stateful"),
        ({"plugin_config": {"logits_hook": False}}, "logits_hook"),
        ({"plugin_config": {"prompt_lookup": True}}, "prompt_lookup"),
        ({"plugin_config": {"NUM_STREAMS": 2}}, "stream"),
        ({"scheduler": SchedulerSettings(cache_eviction_config={})}, "eviction"),
    ],
)
def test_a_model_without_the_hook_says_why(settings, reason):
    if reason == "stream" and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one core has one stream")
    plan = plan_of(ModelSettings("m", miniature("llama"), device="CPU", **settings), 512)
    assert all(reason in plan.limits.conflicts[feature] for feature in HOOKED)
    assert "logits_hook" not in plan.properties and not (plan.batching and plan.batching.has_hook)


@pytest.fixture
def read_only(tmp_path, monkeypatch):
    folder = shutil.copytree(miniature("llama"), tmp_path / "model", ignore=shutil.ignore_patterns(".*"))
    (folder / f".{logits_hook.REWRITE.name}").write_text("a file, where the copy would go")
    monkeypatch.setattr(store, "user_cache", lambda: tmp_path / "cache")
    return folder


def loaded(folder, **properties):
    return load_backend(Load.alone(ModelSettings("m", folder, device="CPU", plugin_config=ONE_CORE | properties), 512))


@slow
def test_the_hook_copies_no_weights_and_survives_the_compile_cache(read_only, tmp_path):
    for properties in ({}, *[{"CACHE_DIR": str(tmp_path / "compiled")}] * 2):
        backend = loaded(read_only, **properties)
        assert HOOKED.isdisjoint(backend.limits.conflicts) and backend.hook_works()
    weights = list(tmp_path.rglob("openvino_model.bin"))
    assert len(weights) == 3 and all(file.samefile(read_only / file.name) for file in weights)


@slow
def test_a_model_whose_weights_cannot_be_linked_is_batched_without_the_hook(read_only, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "link_or_copy", shutil.copyfile)
    limits = loaded(read_only).limits
    assert limits.backend == "batching" and limits.conflicts.keys() >= HOOKED
    assert list(tmp_path.rglob("openvino_model.bin")) == [read_only / "openvino_model.bin"]
