"""The comparison of an accelerator with the CPU. The real engine on the CPU stands in for it, with faults put in."""

import shutil
from dataclasses import replace

import numpy
import pytest

from ovms_py.engine.genai import device_check, devices, loading
from ovms_py.engine.genai.loading import expected_plan, load_backend
from ovms_py.engine.genai.scoring.backends import Embedder, Reranker
from ovms_py.engine.genai.stateful import Stateful
from ovms_py.engine.protocol import Load, Scores
from ovms_py.errors import SetupError
from ovms_py.settings import ModelSettings
from tests.support.miniatures import MINIATURES, miniature

pytestmark = pytest.mark.slow

CONTEXT = 512


class Accelerator:
    def __init__(self, monkeypatch, tmp_path):
        self.driver, self.references, self._fault, self._tmp_path = "1.0", 0, None, tmp_path
        monkeypatch.setattr(devices, "accelerators", lambda device: ["GPU"])
        monkeypatch.setattr(devices, "identity", lambda device: [self.driver])
        monkeypatch.setattr(device_check, "run_in_subprocess", self._run_reference)
        for backend in (Stateful, Embedder, Reranker):
            monkeypatch.setattr(backend, "complete", self._faulty(backend.complete))

    def load(self, name="llama", fault=None, **settings):
        self._fault, folder = fault, self._tmp_path / name
        if not folder.exists():
            shutil.copytree(miniature(name), folder, ignore=shutil.ignore_patterns(".*"))
        settings = {"device": "CPU", "pipeline_type": "LM", "plugin_config": {"CACHE_DIR": ""}} | settings
        self.last = Load.alone(ModelSettings("m", folder, MINIATURES[name][0], **settings), CONTEXT)
        return load_backend(self.last)

    def _run_reference(self, work):
        self.references += 1
        fault, self._fault = self._fault, None
        try:
            return work()
        finally:
            self._fault = fault

    def _faulty(self, complete):
        return lambda backend, tasks: (self._fault or (lambda run, tasks: run(tasks)))(
            lambda tasks: complete(backend, tasks), tasks
        )


@pytest.fixture
def accelerator(monkeypatch, tmp_path):
    return Accelerator(monkeypatch, tmp_path)


def forgets_the_start_of_long_prompts(run, tasks):
    return run([replace(task, prompt=task.prompt[-128:]) for task in tasks])


def gives_token_0(run, tasks):
    """As NaN logits do."""
    return [replace(reply, ids=[0] * len(reply.ids)) for reply in run(tasks)]


def breaks_one_tie_differently(run, tasks):
    (task,), (reply,) = tasks, run(tasks)
    return [replace(reply, ids=[*reply.ids[:3], 7, 7, 7]) if task.max_tokens == 12 else reply]


def restores_garbage(run, tasks, seen=set()):  # noqa: B006
    (task,) = tasks
    was_seen = (start := tuple(task.prompt[:64])) in seen
    seen.add(start)
    return gives_token_0(run, tasks) if was_seen else run(tasks)


def gives_nan(run, tasks):
    return [Scores(numpy.array(scores.rows) * numpy.nan) for scores in run(tasks)]


def mixes_up_the_texts(run, tasks):
    return [Scores(numpy.roll(scores.rows, 1, axis=0)) for scores in run(tasks)]


def test_a_tie_that_goes_the_other_way_costs_one_token(accelerator):
    """In each of five texts. A CPU with bfloat16 breaks a few ties differently of its own accord."""
    agreeing, rest = accelerator.load(fault=breaks_one_tie_differently).limits.agreement.split(" ", 1)
    assert 50 < int(agreeing) <= 55 and rest == "of 60 tokens agree"


@pytest.mark.parametrize(
    ("name", "fault", "detail"),
    [
        ("llama", gives_token_0, "5 of the first 5 tokens differ"),
        ("llama", forgets_the_start_of_long_prompts, "after a prompt of 448"),
        ("llama", restores_garbage, "after a prompt of 448"),
        ("qwen3-embedder", gives_nan, "cosine is nan"),
        ("qwen3-embedder", mixes_up_the_texts, "cosine"),
        ("qwen3-classifier", gives_nan, "logits differ by up to nan"),
        ("qwen3-classifier", mixes_up_the_texts, "logits"),
    ],
)
def test_a_device_that_disagrees_is_refused_until_its_driver_changes(accelerator, name, fault, detail):
    with pytest.raises(SetupError, match=f"disagrees with the CPU.*{detail}"):
        accelerator.load(name, fault)
    with pytest.raises(SetupError, match=detail):
        accelerator.load(name)
    with pytest.raises(SetupError, match=detail):
        expected_plan(accelerator.last)
    accelerator.driver = "1.1"
    assert accelerator.load(name).limits.agreement
    assert accelerator.references == 2


def test_a_verdict_holds_until_the_weights_or_the_settings_change(accelerator):
    agreement = accelerator.load("qwen3-embedder").limits.agreement
    assert (accelerator.load("qwen3-embedder").limits.agreement, accelerator.references) == (agreement, 1)
    accelerator.load("qwen3-embedder", plugin_config={"CACHE_DIR": "", "INFERENCE_NUM_THREADS": 1})
    accelerator.load("qwen3-embedder", repeats_checks=True)
    weights = accelerator.last.folder.path / "openvino_model.bin"
    content = bytearray(weights.read_bytes())
    content[400] ^= 1
    weights.unlink()
    weights.write_bytes(content)
    accelerator.load("qwen3-embedder")
    assert accelerator.references == 4


def test_the_check_can_be_turned_off(accelerator):
    assert accelerator.load("qwen3-embedder", gives_nan, enable_device_check=False).limits.agreement is None


def test_a_model_that_the_cpu_cannot_run_is_served_with_a_warning_and_checked_later(accelerator, monkeypatch, caplog):
    def killed(work):
        raise ChildProcessError("its process was killed")

    with monkeypatch.context() as patch:
        patch.setattr(device_check, "run_in_subprocess", killed)
        assert accelerator.load("qwen3-embedder").limits.agreement is None
    assert "unchecked, because the CPU cannot run it" in caplog.text
    assert accelerator.load("qwen3-embedder").limits.agreement


def test_a_device_that_fails_to_batch_and_then_disagrees_is_not_tried_again(accelerator, monkeypatch):
    def fails(plan, findings):
        attempts.append(plan)
        return replace(findings, batching_fault="batching failed for it")

    attempts = []
    monkeypatch.setattr(loading, "_try_batching", fails)
    for _ in range(2):
        with pytest.raises(SetupError, match="disagrees"):
            accelerator.load(fault=gives_token_0, pipeline_type="AUTO")
    assert (len(attempts), accelerator.references) == (1, 1)


def test_the_cpus_part_is_not_repeated_for_a_device_that_failed_to_load(accelerator):
    def fails(run, tasks):
        raise RuntimeError("CL_OUT_OF_RESOURCES")

    with pytest.raises(RuntimeError):
        accelerator.load("qwen3-embedder", fails)
    assert accelerator.load("qwen3-embedder").limits.agreement == "the embeddings' least cosine is 1.0000"
    assert accelerator.references == 1
