"""The comparison of a conversion with its source, with the exporter's stages run in this process."""

import dataclasses
import json
import shutil

import pytest
import safetensors.numpy
from tokenizers import Tokenizer, pre_tokenizers

from ovms_py.errors import SetupError
from ovms_py.repository.export.checks.compare import compare
from ovms_py.repository.export.checks.reference import save_reference
from ovms_py.repository.export.stages import judge
from tests.support.miniatures import conversion_of, convert, miniature, miniature_source

pytestmark = pytest.mark.slow


@pytest.fixture
def converted(tmp_path):
    """A finished conversion of a miniature, whose source and output a test may change."""

    def make(name, weight_format="fp32"):
        conversion = conversion_of(name, shutil.copytree(miniature(name), tmp_path / "output"), weight_format)
        conversion.scratch.mkdir()
        return dataclasses.replace(conversion, source=shutil.copytree(miniature_source(name), tmp_path / "source"))

    return make


def checks(conversion):
    save_reference(conversion)
    return compare(conversion)


def not_passed(conversion):
    return {check.name: check.outcome for check in checks(conversion) if check.outcome != "passed"}


def change_weights(conversion, change):
    path = conversion.source / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load(path.read_bytes())), path, {"format": "pt"})


def with_gate_and_up_swapped(weights):
    return {n.replace("gate_", "\0").replace("up_", "gate_").replace("\0", "up_"): w for n, w in weights.items()}


@pytest.mark.parametrize(
    ("name", "check"), [("llama", "next tokens"), ("qwen3-embedder", "vectors"), ("qwen3-classifier", "scores")]
)
def test_a_faithful_conversion_passes_and_one_with_misplaced_weights_fails(converted, name, check):
    conversion = converted(name, "int4")  # the most lenient limits
    assert not_passed(conversion) == {}
    change_weights(conversion, with_gate_and_up_swapped)
    with pytest.raises(SetupError, match=f'The check "{check}" failed'):
        judge(name, checks(conversion))


def test_four_bit_weights_pass_only_where_they_were_asked_for(tmp_path):
    conversion = conversion_of("llama", tmp_path / "output", "int4")
    convert(dataclasses.replace(conversion, arguments=[*conversion.arguments, "--group-size", "32"]))
    assert not_passed(conversion) == {}
    assert not_passed(conversion_of("llama", conversion.output, "int8")) == {"next tokens": "failed"}


def test_a_tokenizer_that_lost_a_step_fails(converted):
    conversion = converted("llama")
    tokenizer = Tokenizer.from_file(str(conversion.source / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("e", "isolated"), tokenizer.pre_tokenizer])
    tokenizer.save(str(conversion.source / "tokenizer.json"))
    assert not_passed(conversion) == {"tokenizer.json": "failed", "OpenVINO tokenizer": "failed"}


def test_a_head_that_the_source_lacks_fails(converted):
    conversion = converted("qwen3-classifier")
    change_weights(
        conversion, lambda weights: {name: weight for name, weight in weights.items() if name != "score.weight"}
    )
    with pytest.raises(SetupError, match=r"it needs score\.weight, which the source lacks"):
        judge("acme/ranker", checks(conversion))


def test_a_source_that_transformers_cannot_run_is_installed_with_a_warning(converted, caplog):
    conversion = converted("llama")
    config = json.loads((conversion.source / "config.json").read_text())
    (conversion.source / "config.json").write_text(json.dumps(config | {"hidden_act": "unheard_of"}))
    judge("acme/chat", checks(conversion))
    assert 'Check "next tokens" not run: transformers cannot run the source' in caplog.text
