"""Streamed text against the tokenizers library's own decode."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from io_processing import OutputFormat, OutputParser
from io_processing.vocabulary import TextDecoder
from ovms_py.processor.tokenizer import from_library
from tests.io_processing.output.replies import Reply

SAMPLE = "The weather in  Tromsø is   fine.\n\n東京は晴れ ☀️ the weather"
texts = st.lists(st.sampled_from([*SAMPLE.split(" "), " ", "<s>", "<think>"]) | st.text(max_size=3)).map("".join)


@cache
def load(kind):
    if kind == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer.train_from_iterator([SAMPLE], trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet))
    else:
        merges = [("▁", "▁"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁theø", *map("".join, merges)]
        tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken("<s>", normalized=False)])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer, from_library(tokenizer).vocabulary


def streamed(vocabulary, ids, *, skip_special=True, continues=False):
    decoder = TextDecoder(vocabulary, skip_special=skip_special, continues=continues)
    return "".join(decoder.feed([token]) for token in ids) + decoder.finish()


def parsed(vocabulary, ids, **options):
    parser = OutputParser(OutputFormat(vocabulary, None, None), [], **options)
    return Reply.of(parser.feed(ids) + parser.finish(cut=False)).content


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@given(text=texts)
def test_the_stream_is_what_the_tokenizer_decodes(kind, text):
    tokenizer, vocabulary = load(kind)
    ids = tokenizer.encode(text).ids
    assert streamed(vocabulary, ids) == parsed(vocabulary, ids) == tokenizer.decode(ids)
    assert streamed(vocabulary, ids, skip_special=False) == tokenizer.decode(ids, skip_special_tokens=False)


@given(st.lists(st.integers(0, 300)))
def test_any_ids_decode_as_the_tokenizer_does_even_if_they_are_not_utf8(ids):
    tokenizer, vocabulary = load("byte-level")
    assert streamed(vocabulary, ids) == parsed(vocabulary, ids) == tokenizer.decode(ids)


def test_text_that_continues_a_prompt_keeps_its_first_space():
    tokenizer, vocabulary = load("sentencepiece")
    ids = tokenizer.encode("the").ids
    assert streamed(vocabulary, ids, continues=True) == parsed(vocabulary, ids, prefill=True) == " the"
