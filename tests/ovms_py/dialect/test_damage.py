"""Tokenizers whose own pattern an earlier conversion replaced with GPT-2's."""

import json
import shlex

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from ovms_py.cli import translate
from ovms_py.cli.flags import parse
from ovms_py.dialect import inspect, load_dialect
from ovms_py.provenance import Provenance, write_provenance
from ovms_py.settings import ModelSettings
from scripts.support.checkout import ROOT

GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
# As in Granite's pattern, a word takes the sign before it along.
OWN = pre_tokenizers.Sequence(
    [
        pre_tokenizers.Split(Regex(r"[^\p{L}]?\p{L}+|[^\p{L}]+"), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
)


def saved(folder, trained_with, saved_with):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = trained_with, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=GPT2.alphabet(), show_progress=False)
    tokenizer.train([str(path) for path in sorted(ROOT.glob("ovms_py/api/*.py"))], trainer)
    tokenizer.pre_tokenizer = saved_with
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return ModelSettings("model", folder)


def test_a_damaged_folder_opens_and_names_the_command_that_replaces_it(tmp_path, caplog):
    model = saved(tmp_path / "my models/acme/chat", OWN, GPT2)
    dialect = load_dialect(model)
    assert dialect.encode("calculate_tip")
    assert dialect.damage in caplog.text and dialect.damage in inspect(model)
    given = parse(shlex.split(dialect.damage.partition("run: ovms-py ")[2]))
    assert (given.mode, given.overwrite_models) == ("pull", True)
    assert translate.repository(given) / given.source_model == model.path


def test_a_folder_that_was_moved_is_still_named_as_the_hub_names_it(tmp_path):
    model = saved(tmp_path / "renamed", OWN, GPT2)
    noted = {"quantization_config": {"tokenizer": "/models/acme/.chat-1.0.partial/download"}}
    (model.path / "openvino_config.json").write_text(json.dumps(noted))
    assert load_dialect(model).damage.endswith("--source_model acme/chat-1.0 --overwrite_models")


def test_a_model_that_came_damaged_from_the_hub_is_not_to_be_pulled_again(tmp_path):
    model = saved(tmp_path / "acme/chat-ov", OWN, GPT2)
    write_provenance(model.path, Provenance("acme/chat-ov", "abc123"))
    assert load_dialect(model).damage.endswith("Replace it with the original model's.")
    assert "acme/chat-ov at revision abc123, downloaded ready-made" in inspect(model)


@pytest.mark.parametrize("cutter", [GPT2, OWN], ids=["gpt2", "own"])
def test_a_healthy_tokenizer_raises_no_alarm(tmp_path, cutter):
    assert load_dialect(saved(tmp_path / "acme/chat", cutter, cutter)).damage is None


def test_a_lost_step_that_cuts_no_token_raises_no_alarm(tmp_path, small_model):
    """SmolLM2 as the last release saved it."""
    tokenizer = Tokenizer.from_file(str(small_model / "tokenizer.json"))
    tokenizer.pre_tokenizer = GPT2
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert load_dialect(ModelSettings("model", tmp_path)).damage is None


@pytest.mark.parametrize("record", ["{", "[]", '{"checks": 3}', '{"source": "a", "revision": null, "checks": [1]}'])
def test_a_record_that_cannot_be_read_counts_as_none(tmp_path, record):
    model = saved(tmp_path / "acme/chat", GPT2, GPT2)
    (model.path / "provenance.json").write_text(record)
    assert "Source not recorded" in " ".join(inspect(model).split())
