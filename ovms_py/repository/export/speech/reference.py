"""The stage that runs a speech model, as it was published, on the samples."""

from typing import Any
from unittest import mock

import numpy
import torch
import transformers

from ovms_py.kinds import SPEECH_TO_TEXT, describes_kokoro
from ovms_py.model_files.folder import ModelFolder
from ovms_py.repository.export.checks.reference import brief
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.source import original_tokenizer, source_model
from ovms_py.repository.export.speech import kokoro, samples
from ovms_py.repository.export.speech.samples import Reference

_Tensors = dict[str, Any]


def save_reference(conversion: Conversion) -> None:
    try:
        with torch.no_grad(), source_model.LinearInFloat32():
            tensors, absent = _run(conversion)
    except Exception as error:  # as for other kinds, the model is then installed with a warning
        return Reference(error=brief(error)).save(conversion)
    values = {name: (each.float() if each.is_floating_point() else each).numpy() for name, each in tensors.items()}
    if any(numpy.isnan(each).any() for each in values.values()):
        return Reference(missing=absent, error="its own output is not a number").save(conversion)
    Reference(values).save(conversion)


def _run(conversion: Conversion) -> tuple[_Tensors, list[str]]:
    """Also gives the names of the weights that the source lacks."""
    if describes_kokoro(conversion.source_config):
        return _kokoro(conversion), []
    model, absent = source_model.load(conversion)
    run = _whisper if conversion.kind == SPEECH_TO_TEXT else _speecht5
    return run(conversion, model, original_tokenizer.load(conversion)), absent


def _whisper(conversion: Conversion, model: Any, tokenizer: Any) -> _Tensors:
    """The logits for each token of the right transcript."""
    extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
    features = extractor(samples.utterance(), sampling_rate=samples.RATE, return_tensors="pt").input_features
    task = "<|en|><|transcribe|>" if ModelFolder(conversion.output).generation_config["is_multilingual"] else ""
    prompt, words = (
        torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        for text in (f"<|startoftranscript|>{task}<|notimestamps|>", f" {samples.SENTENCES}")
    )
    ids = torch.cat([prompt, words], 1)
    logits = model(features.to(model.dtype), decoder_input_ids=ids, use_cache=False).logits
    return {"features": features, "prompt": prompt, "words": words, "logits": logits[0, prompt.shape[1] - 1 :]}


def _kokoro(conversion: Conversion) -> _Tensors:
    weights = next(conversion.source.glob("*.pth"))
    model = kokoro.model_class()(conversion.source.name, conversion.source_config, str(weights)).eval()
    return {"sound": model.forward_with_tokens(*map(torch.tensor, samples.kokoro_inputs(conversion.output)))[0]}


def _speecht5(conversion: Conversion, model: Any, tokenizer: Any) -> _Tensors:
    """Its decoder drops inputs at random even as it speaks. Here, and in `compare`, it keeps them all."""
    ids = torch.tensor([tokenizer.encode(samples.TEXT)])
    speaker = torch.tensor(samples.speaker(model.config.speaker_embedding_dim))
    ratio = (samples.FRAMES + 0.5) * model.config.reduction_factor / ids.shape[1]
    steps = []
    model.float().speech_decoder_postnet.feat_out.register_forward_hook(lambda _, __, frames: steps.append(frames))
    with mock.patch("torch.bernoulli", lambda like, p: torch.full_like(like, p > 0)):
        spectrogram = model.generate_speech(ids, speaker, minlenratio=ratio, maxlenratio=ratio)
    vocoder = transformers.SpeechT5HifiGan.from_pretrained(conversion.vocoder, dtype=torch.float32)
    frames = torch.stack(steps).view(len(steps), 1, model.config.reduction_factor, -1)
    return {"ids": ids, "speaker": speaker, "frames": frames, "spectrogram": spectrogram, "sound": vocoder(spectrogram)}
