"""Tiny random speech models of the real architectures, as transformers saves them."""

import io
import math
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers

_ALPHABET = "abcdefghijklmnopqrstuvwxyz ABCDEFGHIJKLMNOPQRSTUVWXYZ .,!?'-"
_SIZES = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}


def save_speecht5(model: Path, vocoder: Path, dropout: float = 0.5) -> None:
    """The real one drops inputs of its decoder at random as it speaks. With `dropout` 0 it always speaks the same."""
    model.mkdir(parents=True)
    trained = io.BytesIO()
    ids: dict[str, Any] = {"bos_id": 0, "pad_id": 1, "eos_id": 2, "unk_id": 3}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([_ALPHABET]), model_writer=trained, model_type="char", minloglevel=2, **ids
    )
    (model / "spm_char.model").write_bytes(trained.getvalue())
    tokenizer = transformers.SpeechT5Tokenizer(str(model / "spm_char.model"))
    transformers.SpeechT5Processor(transformers.SpeechT5FeatureExtractor(), tokenizer).save_pretrained(model)
    config = transformers.SpeechT5Config(
        vocab_size=len(tokenizer),
        hidden_size=32,
        speech_decoder_prenet_units=32,
        speech_decoder_prenet_dropout=dropout,
        speech_decoder_postnet_units=32,
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in _SIZES.items()},
    )
    torch.manual_seed(0)
    speaker = _widened(transformers.SpeechT5ForTextToSpeech(config))
    torch.nn.init.constant_(speaker.speech_decoder_postnet.prob_out.bias, -10)  # so it speaks up to its limit
    speaker.save_pretrained(model)
    sizes = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=64, resblock_kernel_sizes=[3])
    sizes.resblock_dilation_sizes = [[1, 3]]
    _widened(transformers.SpeechT5HifiGan(sizes)).save_pretrained(vocoder)


def save_whisper(folder: Path, tokenizer_folder: Path, **config: Any) -> None:
    """In float16, as large-v3 and turbo are, and with no more files than a trainer's checkpoint has."""
    sizes = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in _SIZES.items()}
    tokens = {"decoder_start_token_id": 50258, "bos_token_id": 50257, "eos_token_id": 50257, "pad_token_id": 50257}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(d_model=32, **sizes | tokens | config)
    )
    _widened(model).half().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)


def _widened(model: Any) -> Any:
    """With the usual first weights, the output hardly depends on the input."""
    for weight in model.requires_grad_(False).parameters():
        if weight.ndim > 1:
            weight.normal_(std=1 / math.sqrt(weight[0].numel()))
    return model
