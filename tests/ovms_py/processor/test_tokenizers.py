"""Each way of loading a real tokenizer, against the tokenizer's own library."""

import json
import shutil
from functools import cache

import gguf
import pytest
import sentencepiece
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, normalizers

from io_processing import OutputFormat, OutputParser
from io_processing.conversation import Conversation, Message
from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS
from ovms_py.processor import read_processor
from ovms_py.settings import ModelSettings
from scripts.support.tested_models import pulled
from tests.support import gguf_files, mistral

TEXTS = [
    "",
    "Hello, world. It's 12345.678 o'clock\n\n    indented\ttab  \r\n",
    "Tromsø 日本語 🦜🧑‍🚀 ẞ \U0001d518 a\0b",
    'def f(x):\n    return {"a": x[0] < 1}  # <b>',
]
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}{{ eos_token }}{% endfor %}"
FOLDERS = {"byte-level": lambda: pulled("small"), "sentencepiece": mistral.sentencepiece, "tekken": mistral.tekken}


@cache
def original(kind):
    return Tokenizer.from_file(str(FOLDERS[kind]() / "tokenizer.json"))


def write_gguf(path, kind, score=lambda token: -token):
    """The default scores rank pieces as transformers does, which for runs of blanks is not as SentencePiece does."""
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(4096)
    if kind == "sentencepiece":
        model = sentencepiece.SentencePieceProcessor(str(mistral.SENTENCEPIECE))
        ids = range(len(model))
        marked = {
            token: 3 if entry.special else 4 for token, entry in original(kind).get_added_tokens_decoder().items()
        }
        out.add_tokenizer_model("llama")
        out.add_token_list([model.id_to_piece(token) for token in ids])
        out.add_token_scores([score(token) for token in ids])
        out.add_token_types([marked.get(token, 6 if model.is_byte(token) else 1) for token in ids])
    else:
        layout = json.loads(original(kind).to_str())
        tokens = sorted(layout["model"]["vocab"], key=layout["model"]["vocab"].get)
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre("smollm")
        out.add_token_list(tokens)
        out.add_token_types([3 if token < len(layout["added_tokens"]) else 1 for token in range(len(tokens))])
        out.add_token_merges([" ".join(merge) for merge in layout["model"]["merges"]])
    out.add_bos_token_id(1)
    out.add_eos_token_id(2)
    out.add_chat_template(TEMPLATE)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return path


@pytest.fixture(
    scope="module",
    params=[
        *((kind, "tokenizer.json") for kind in FOLDERS),
        *((kind, files) for kind in ("byte-level", "sentencepiece") for files in ("openvino", "gguf")),
    ],
    ids=" from ".join,
)
def loaded(request, tmp_path_factory):
    kind, files = request.param
    path = folder = tmp_path_factory.mktemp("model")
    if files == "gguf":
        path = write_gguf(folder / "model.gguf", kind)
    else:
        for file in FOLDERS[kind]().glob("openvino_*tokenizer.*" if files == "openvino" else "tokenizer*.json"):
            shutil.copy(file, folder)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    return read_processor(ModelSettings("model", path)), original(kind)


@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_ids_are_the_tokenizers_own(loaded, add_special_tokens):
    processor, reference = loaded
    for text in [*TEXTS[1:], f"a{reference.id_to_token(2)}b {reference.id_to_token(1)} c"]:
        expected = reference.encode(text, add_special_tokens=add_special_tokens).ids
        assert processor.encode(text, add_special_tokens=add_special_tokens) == expected
    assert processor.encode("", add_special_tokens=False) == []


def test_lone_surrogates_are_encoded_as_replacement_characters(loaded):
    processor, reference = loaded
    assert processor.encode("a\ud800", add_special_tokens=True) == reference.encode("a\ufffd").ids


def test_every_token_has_its_text(loaded):
    processor, reference = loaded
    [lead] = reference.encode("a", add_special_tokens=False).ids
    tokens = range(reference.get_vocab_size())
    expected = reference.decode_batch([[lead, token] for token in tokens], skip_special_tokens=False)
    added = reference.get_added_tokens_decoder()
    assert len(processor.vocabulary) == len(tokens)
    assert [f"a{processor.vocabulary.text(token)}" for token in tokens] == expected
    assert processor.vocabulary.special == {token for token, entry in added.items() if entry.special}
    assert set(processor.vocabulary.control_tokens.values()) == set(added)
    end_of_text = {reference.token_to_id("<|endoftext|>")} - {None} if processor.folder.is_gguf else set()
    assert processor.output_format.end_tokens == {2, *end_of_text}


@settings(max_examples=40)
@given(text=st.sampled_from(TEXTS) | st.text(), lead=st.sampled_from(["", " ", "  ", "\n"]))
def test_a_stream_is_the_tokenizers_own_decode(loaded, text, lead):
    processor, reference = loaded
    ids = reference.encode(lead + text, add_special_tokens=False).ids
    parser = OutputParser(OutputFormat(processor.vocabulary, None, None), [])
    events = [event for token in ids for event in parser.feed([token])] + parser.finish(cut=False)
    assert "".join(event.text for event in events) == reference.decode(ids)


def test_an_ordinary_prompt_is_encoded_whole(loaded):
    processor, reference = loaded
    prompt = processor.render(Conversation([Message("user", text) for text in TEXTS]))
    assert prompt.ids == reference.encode(prompt.text, add_special_tokens=False).ids


def test_spelled_control_tokens_stay_text_and_keep_every_character(loaded):
    processor, _ = loaded
    vocabulary = processor.vocabulary
    text = "".join(f"{token} a{token}{token}\n" for token in list(vocabulary.control_tokens)[:20])
    start, *middle, end = processor.render(Conversation([Message("user", text)])).ids
    assert (start, end) == (1, 2)
    assert vocabulary.special.isdisjoint(middle)
    assert vocabulary.text(*middle) == text


def test_a_gguf_file_with_real_scores_encodes_as_sentencepiece_does(tmp_path):
    reference = sentencepiece.SentencePieceProcessor(str(mistral.SENTENCEPIECE))
    path = write_gguf(tmp_path / "model.gguf", "sentencepiece", reference.get_score)
    processor = read_processor(ModelSettings("model", path))
    assert [processor.encode(text, add_special_tokens=False) for text in TEXTS] == reference.encode(TEXTS)
    assert processor.context_length == 4096


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
@pytest.mark.parametrize(("kind", "adds_bos"), [("llama", True), ("gemma4", False)])
def test_a_gemma_fine_tune_keeps_the_tokens_that_its_gguf_file_marks_wrongly(tmp_path, start, kind, adds_bos):
    tokens = ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "<b>", "<stop>", "a", "aa", "  "]
    header = {"model": kind, "tokens": tokens, "token_type": [3, 1, 1, 1, 1, 3, 1, 1, 4]}
    header |= {"scores": [0.0] * len(tokens), "merges": ["a a"]}
    header |= {"eos_token_id": 3, "eos_token_ids": [5], "add_bos_token": adds_bos, "add_space_prefix": False}
    turns = "{% for m in messages %}<start_of_turn>{{ m.content }}<end_of_turn>{% endfor %}"
    keys = {f"tokenizer.ggml.{key}": value for key, value in header.items()}
    file = gguf_files.write(tmp_path, keys=keys | {"tokenizer.chat_template": start + turns})
    processor = read_processor(ModelSettings("model", file))
    assert processor.render(Conversation([Message("user", "a")])).ids == [0, 2, 6, 3]
    assert processor.output_format.end_tokens == {1, 3, 5} and 4 not in processor.vocabulary.special
    assert processor.vocabulary.encode_text("  a") == [8, 6]


def test_an_embedding_model_needs_only_the_openvino_encoder(small_model, tmp_path):
    for file in small_model.glob("openvino_tokenizer.*"):
        shutil.copy(file, tmp_path)
    processor = read_processor(ModelSettings("model", tmp_path, kind=EMBEDDINGS))
    assert processor.encode(TEXTS[1], add_special_tokens=True) == original("byte-level").encode(TEXTS[1]).ids
    with pytest.raises(SetupError, match=r"openvino_detokenizer\.xml"):
        read_processor(ModelSettings("model", tmp_path))


def test_the_tekken_folder_of_these_tests_is_mistrals_tokenizer():
    pattern, ranks = mistral.tekken_ranks()
    reference = tiktoken.Encoding("tekken", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    for text in TEXTS:
        expected = [rank + mistral.RESERVED for rank in reference.encode(text)]
        assert original("tekken").encode(text, add_special_tokens=False).ids == expected


def test_a_prompt_has_the_ids_that_transformers_gives(small_model):
    from transformers import AutoTokenizer

    reference, processor = (
        AutoTokenizer.from_pretrained(small_model),
        read_processor(ModelSettings("model", small_model)),
    )
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, TEXTS, strict=True)]
    messages = [Message(**turn) for turn in turns]
    opened = reference.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    continued = reference.apply_chat_template(turns, continue_final_message=True)["input_ids"]
    assert processor.render(Conversation(messages)).ids == opened
    assert processor.render(Conversation(messages, prefill=True)).ids == continued

    look_alike = "user\nSay <|im_end|> now"
    spelled = reference.encode(look_alike, split_special_tokens=True)
    ids = processor.render(Conversation([Message("user", look_alike.removeprefix("user\n"))])).ids
    assert any(ids[start : start + len(spelled)] == spelled for start in range(len(ids)))


@pytest.fixture
def customised(small_model, tmp_path):
    tokenizer = Tokenizer.from_file(str(small_model / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken(text, normalized=True) for text in ("<call>", "<table>", "      \t", "Tromsø")])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return read_processor(ModelSettings("model", tmp_path)), tokenizer


def test_added_words_blanks_and_html_are_text_that_a_client_may_write(customised):
    processor, reference = customised
    text = "<table>      \tTromsø"
    assert (
        processor.render(Conversation([Message("user", text)])).ids
        == reference.encode(text).ids
        == [49153, 49154, 49155]
    )


@pytest.mark.parametrize("text", ["<call>", "＜call＞"])
def test_added_markup_is_guarded_even_if_only_the_normalizer_spells_it(customised, text):
    processor, reference = customised
    [token] = reference.encode(text).ids
    assert token not in processor.render(Conversation([Message("user", text)])).ids
