"""Each family's fill-in-the-middle prompt."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from io_processing import Vocabulary
from ovms_py.processor import read_processor
from ovms_py.processor.infill import Infill, InfillFormat
from ovms_py.processor.tokenizer import from_library
from ovms_py.settings import ModelSettings
from tests.support import mistral

STARCODER = "<fim_prefix> <fim_middle> <fim_suffix> <file_sep>"


@pytest.mark.parametrize(
    ("tokens", "prompt"),
    [
        ("<|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|endoftext|>", "<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>"),
        (STARCODER, "<fim_prefix>a<fim_suffix>z<fim_middle>"),
        (f"<assistant> </assistant> {STARCODER}", "<fim_suffix>z<fim_prefix>a<fim_middle>"),
        ("<｜fim▁hole｜> <｜fim▁begin｜> <｜fim▁end｜>", "<｜fim▁begin｜>a<｜fim▁hole｜>z<｜fim▁end｜>"),
        ("<[fim-prefix]> <[fim-middle]> <[fim-suffix]>", "<[fim-suffix]>z<[fim-prefix]>a<[fim-middle]>"),
        ("[PREFIX] [MIDDLE] [SUFFIX]", "[SUFFIX]z[PREFIX]a"),
    ],
)
def test_the_order_is_the_familys_and_text_stays_text(tokens, prompt):
    vocabulary = Vocabulary.of_bytes(tokens.split())
    format = InfillFormat.find(vocabulary)
    assert vocabulary.text(*(plain := format.encode(Infill("a", "z")))) == prompt
    assert vocabulary.control_tokens[tokens.split()[-1]] in format.end_tokens
    spelled = format.encode(Infill(tokens, tokens))
    assert [token for token in spelled if token > 255] == [token for token in plain if token > 255]
    assert vocabulary.text(*spelled).count(tokens) == 2


def test_some_of_the_markers_are_not_enough():
    assert InfillFormat.find(Vocabulary.of_bytes(["<fim_prefix>", "<fim_suffix>", "<file_sep>"])) is None


@pytest.mark.parametrize("prefix", ["def f():\n    ", "  x = ", ""])
def test_codestrals_prompt_is_that_of_mistrals_own_library(prefix):
    from mistral_common.protocol.fim.request import FIMRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    request = FIMRequest(prompt=prefix, suffix="return [PREFIX]\n")
    expected = MistralTokenizer.from_file(mistral.SENTENCEPIECE).encode_fim(request).tokens
    processor = read_processor(ModelSettings("model", mistral.sentencepiece()))
    assert processor.render_infill(Infill(request.prompt, request.suffix)).ids == expected


def test_code_llamas_markers_may_be_ordinary_pieces():
    markers = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
    merges = list(dict.fromkeys((marker[:end], marker[end]) for marker in markers for end in range(1, len(marker))))
    merges.append(("▁", "a"))
    pieces = dict.fromkeys([*"\naz", *"".join(markers), *map("".join, merges)])
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(split=False), decoders.Metaspace()
    ids = InfillFormat.find(from_library(tokenizer).vocabulary).encode(Infill("a", "z <MID>"))
    assert [tokenizer.id_to_token(token) for token in ids] == ["▁<PRE>", "▁a", "▁<SUF>", *"z▁<MID>", "▁<MID>"]
