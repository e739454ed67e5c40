import shutil
from dataclasses import replace

import pytest

from ovms_py.engine.genai import devices, reference
from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.loading import load_backend
from ovms_py.engine.genai.rewrites import logits_hook
from ovms_py.engine.protocol import Load
from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import ModelSettings
from scripts.support import playback
from tests.support.miniatures import miniature


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(playback.build({"greeting": "Hello."}).folder, tmp_path / "model")


@pytest.mark.parametrize("name", ["openvino_model.bin", "openvino_model.xml", "openvino_tokenizer.bin"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    ModelFolder(folder).check(needs_detokenizer=True)
    (folder / name).write_bytes((folder / name).read_bytes()[:-200])
    with pytest.raises(SetupError, match=f"{name} is truncated"):
        ModelFolder(folder).check(needs_detokenizer=True)
    (folder / name).unlink()
    with pytest.raises(SetupError, match=f"{name} is missing"):
        ModelFolder(folder).check(needs_detokenizer=True)


def test_weights_that_are_longer_than_their_graph_needs_are_another_models(folder):
    with (folder / "openvino_model.bin").open("ab") as weights:
        weights.write(bytes(4))
    with pytest.raises(SetupError, match=r"openvino_model.bin does not belong to openvino_model.xml"):
        ModelFolder(folder).check(needs_detokenizer=True)


@pytest.mark.slow
def test_a_model_whose_batching_fails_runs_stateful(folder, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(Batching, "__init__", fail)
    backend = load_backend(Load.alone(ModelSettings("model", folder, device="CPU"), 512))
    assert not isinstance(backend, Batching) and "batching failed for it: no such kernel" in caplog.text


@pytest.mark.slow
def test_a_trial_that_has_passed_is_repeated_only_for_another_hook_or_cpu(folder, monkeypatch):
    def trials(*failing, **settings):
        tried = []
        for name in every:
            monkeypatch.setattr(Batching, name, lambda _, name=name: tried.append(name) or name not in failing)
        load_backend(Load.alone(ModelSettings("m", folder, device="CPU", **settings), 512))
        return tried

    every = ["_widening_works", "hook_works", "reads_negative_ids"]
    assert trials(repeats_checks=True) == every
    assert trials() == []
    monkeypatch.setattr(logits_hook, "REWRITE", replace(logits_hook.REWRITE, version=0))
    assert trials() == ["_widening_works", "hook_works"]
    monkeypatch.setattr(devices, "full_name", lambda device: "Another")
    assert trials("reads_negative_ids") == every
    assert trials() == ["reads_negative_ids"]


def test_batching_that_cannot_be_checked_is_not_used(tmp_path, monkeypatch, caplog):
    def killed(work):
        raise ChildProcessError("its process was killed")

    monkeypatch.setattr(reference, "run_in_subprocess", killed)
    model = ModelSettings("m", miniature("llama"), plugin_config={"CACHE_DIR": str(tmp_path)})
    assert load_backend(Load.alone(model, 512)).limits.backend == "stateful"
    assert "could not be checked" in caplog.text
