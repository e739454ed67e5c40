"""The comparison of a conversion with its source, with the exporter's stages run in this process."""

import dataclasses
import json
import shutil

import pytest
import safetensors.numpy
from tokenizers import Tokenizer, pre_tokenizers

from ovms_py.errors import SetupError
from ovms_py.repository.export import proof, reference
from ovms_py.repository.export.stages import judge
from tests.support.miniatures import convert, job_for, miniature, miniature_source


@pytest.fixture
def job_of(tmp_path):
    """A finished conversion of a miniature, whose source and output a test may change."""

    def make(name, weight_format="fp32"):
        job = job_for(name, shutil.copytree(miniature(name), tmp_path / "output"), weight_format)
        job.scratch.mkdir()
        return dataclasses.replace(job, source=shutil.copytree(miniature_source(name), tmp_path / "source"))

    return make


def checks(job):
    reference.run(job)
    return proof.compare(job)


def not_passed(job):
    return {check.name: check.outcome for check in checks(job) if check.outcome != "passed"}


def change_weights(job, change):
    path = job.source / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load(path.read_bytes())), path, {"format": "pt"})


def with_gate_and_up_swapped(weights):
    return {n.replace("gate_", "\0").replace("up_", "gate_").replace("\0", "up_"): w for n, w in weights.items()}


@pytest.mark.parametrize(
    ("name", "check"), [("llama", "next tokens"), ("qwen3-embedder", "vectors"), ("qwen3-classifier", "scores")]
)
def test_a_faithful_conversion_passes_and_one_with_misplaced_weights_fails(job_of, name, check):
    job = job_of(name, "int4")  # the most lenient limits
    assert not_passed(job) == {}
    change_weights(job, with_gate_and_up_swapped)
    with pytest.raises(SetupError, match=f'The check "{check}" failed'):
        judge(name, checks(job))


def test_four_bit_weights_pass_only_where_they_were_asked_for(tmp_path):
    job = job_for("llama", tmp_path / "output", "int4")
    convert(dataclasses.replace(job, arguments=[*job.arguments, "--group-size", "32"]))
    assert not_passed(job) == {}
    assert not_passed(job_for("llama", job.output, "int8")) == {"next tokens": "failed"}


def test_a_tokenizer_that_lost_a_step_fails(job_of):
    job = job_of("llama")
    tokenizer = Tokenizer.from_file(str(job.source / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("e", "isolated"), tokenizer.pre_tokenizer])
    tokenizer.save(str(job.source / "tokenizer.json"))
    assert not_passed(job) == {"tokenizer.json": "failed", "OpenVINO tokenizer": "failed"}


def test_a_head_that_the_source_lacks_fails(job_of):
    job = job_of("qwen3-classifier")
    change_weights(job, lambda weights: {name: weight for name, weight in weights.items() if name != "score.weight"})
    with pytest.raises(SetupError, match=r"it needs score\.weight, which the source lacks"):
        judge("acme/ranker", checks(job))


def test_a_source_that_transformers_cannot_run_is_installed_with_a_warning(job_of, caplog):
    job = job_of("llama")
    config = json.loads((job.source / "config.json").read_text())
    (job.source / "config.json").write_text(json.dumps(config | {"hidden_act": "unheard_of"}))
    judge("acme/chat", checks(job))
    assert 'Check "next tokens" not run: transformers cannot run the source' in caplog.text
