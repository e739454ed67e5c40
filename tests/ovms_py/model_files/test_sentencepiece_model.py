"""A tokenizer.model that is read in place of tokenizer.json, against SentencePiece itself."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece

from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.preprocessing import sentencepiece_model
from ovms_py.processor import read_processor
from ovms_py.settings import ModelSettings

LINES = Path(sentencepiece_model.__file__).read_text(encoding="utf-8").splitlines()
TEXTS = [*LINES, "\n".join(LINES[:9]), "  two  blanks ", "naïve 猫 🙂", "a[UNUSED_0]b", "<0x41>"]
# As InternLM2's was trained. Its tokenizer_config.json then gives the unused pieces names.
INTERNLM = {"add_dummy_prefix": False, "user_defined_symbols": ["[UNUSED_0]", "[UNUSED_1]", "▁▁▁▁"]}
SIZE = 500


def exported(folder, added=None, **options):
    plain = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options = plain | {"vocab_size": SIZE, "byte_fallback": True, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=(model := io.BytesIO()), **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "openvino_detokenizer.xml").write_text('<net><layer type="SentencepieceDetokenizer"/></net>')
    declared = {token: {"content": text, "special": True, "normalized": False} for token, text in (added or {}).items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": declared, "eos_token": "</s>"}))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize("options", [INTERNLM, {}], ids=["internlm", "llama"])
def test_texts_get_the_ids_of_sentencepiece(tmp_path, options):
    original = exported(tmp_path, **options)
    encode = read_processor(ModelSettings("model", tmp_path)).encode
    assert [encode(text, add_special_tokens=True) for text in TEXTS] == original.encode(TEXTS, add_bos=True)
    assert ModelFolder(tmp_path).lacks_openvino_tokenizer


def test_added_tokens_replace_unused_pieces_or_follow_the_last(tmp_path):
    original = exported(tmp_path, {4: "<|im_end|>", SIZE: "<IMG_CONTEXT>"}, **INTERNLM)
    vocabulary = read_processor(ModelSettings("model", tmp_path)).vocabulary
    ids = vocabulary.encode(text := "<IMG_CONTEXT>the file<|im_end|>")
    assert ids == [SIZE, *original.encode("the file"), 4]
    assert vocabulary.text(*ids) == text


def test_a_file_that_normalizes_its_text_is_refused(tmp_path):
    exported(tmp_path, normalization_rule_name="nmt_nfkc")
    with pytest.raises(SetupError, match=r"tokenizer\.model.*copy tokenizer\.json"):
        read_processor(ModelSettings("model", tmp_path))
