"""Tokenizers whose own pattern an earlier conversion replaced with GPT-2's."""

import shutil

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from ovms_py.cli.inspection import inspect
from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS
from ovms_py.model_files.provenance import Check, Provenance, write_provenance
from ovms_py.processor import read_processor
from ovms_py.settings import ModelSettings
from scripts.support.checkout import ROOT
from scripts.support.mock_hub import files_of
from scripts.support.tested_models import pulled

TEXTS = [
    'calculate_tip({"bill": 1234567.50, "rates": [\n    15,\n    20]})',
    "Steps:\n\n1. I'LL go.\r\n2. Don't.  \t",
    "Привет, 世界! Ça coûte ٣٤ € 🙂",
    (ROOT / "README.md").read_text(encoding="utf-8"),
]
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


@pytest.mark.parametrize("role", [pytest.param("granite", marks=pytest.mark.slow), "small"])
def test_a_known_vocabulary_gets_the_ids_of_its_original_back(tmp_path, role):
    original = Tokenizer.from_file(str(pulled(role) / "tokenizer.json"))
    expected = [original.encode(text).ids for text in TEXTS]
    original.pre_tokenizer = GPT2
    assert [original.encode(text).ids for text in TEXTS] != expected
    original.save(str(tmp_path / "tokenizer.json"))
    before, model = files_of(tmp_path), ModelSettings("model", tmp_path)

    processor = read_processor(model)
    assert [processor.encode(text) for text in TEXTS] == expected
    assert "restored in memory" in inspect(model)
    assert files_of(tmp_path) == before


def test_an_unknown_vocabulary_is_refused_until_it_has_its_original_tokenizer(tmp_path):
    model = saved(tmp_path / "damaged", OWN, GPT2)
    with pytest.raises(SetupError, match=r"copy its tokenizer\.json over this one"):
        read_processor(model)
    shutil.copy(saved(tmp_path / "original", OWN, OWN).path / "tokenizer.json", model.path)
    assert read_processor(model).encode("calculate_tip")


@pytest.mark.slow
def test_an_embedder_is_refused_since_the_engine_tokenizes_its_texts(tmp_path):
    tokenizer = Tokenizer.from_file(str(pulled("granite") / "tokenizer.json"))
    tokenizer.pre_tokenizer = GPT2
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(SetupError, match=r"--overwrite_models\.$"):
        read_processor(ModelSettings("model", tmp_path, kind=EMBEDDINGS))


def test_only_a_checked_conversion_is_trusted_to_be_as_its_source(tmp_path):
    model = saved(tmp_path / "acme/chat", OWN, GPT2)
    write_provenance(model.path, Provenance("acme/chat-ov", "abc123"))
    with pytest.raises(SetupError, match="was damaged"):
        read_processor(model)
    write_provenance(model.path, Provenance("acme/chat", "abc123", [Check("tokenizer.json", "passed", "")]))
    assert "acme/chat at revision abc123, converted" in inspect(model)


@pytest.mark.parametrize("cutter", [GPT2, OWN], ids=["gpt2", "own"])
def test_a_healthy_tokenizer_is_left_alone(tmp_path, cutter):
    model, text = saved(tmp_path / "acme/chat", cutter, cutter), "".join(TEXTS[:3])
    assert (
        read_processor(model).encode(text) == Tokenizer.from_file(str(model.path / "tokenizer.json")).encode(text).ids
    )


@pytest.mark.parametrize("record", ["{", "[]", '{"checks": 3}', '{"source": "a", "revision": null, "checks": [1]}'])
def test_a_record_that_cannot_be_read_counts_as_none(tmp_path, record):
    model = saved(tmp_path / "acme/chat", GPT2, GPT2)
    (model.path / "provenance.json").write_text(record)
    assert "Source not recorded" in " ".join(inspect(model).split())
