"""The rewritten graphs, on whisper-tiny, beside the exported ones, which read all of the padding."""

import json
import shutil
from dataclasses import replace

import numpy as np
import openvino as ov
import pytest

from ovms_py.engine.genai.loading import load_backend
from ovms_py.engine.genai.rewrites import whisper_padding
from ovms_py.engine.genai.speech.whisper import trial_task
from ovms_py.engine.protocol import Load
from ovms_py.kinds import SPEECH_TO_TEXT
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import DECODER_GRAPH, ENCODER_GRAPH
from ovms_py.settings import ModelSettings
from scripts.support.tested_models import EXACT, pulled

pytestmark = pytest.mark.slow

SAID = " Please turn on the light in the kitchen and close the window."
PROMPT, END = [50258, 50259, 50359, 50363], 50257  # to transcribe English, without timestamps


@pytest.fixture(scope="module")
def models():
    folder = pulled("transcription")
    whole, sampled = ([ov.Core().read_model(folder / name) for name in (ENCODER_GRAPH, DECODER_GRAPH)] for _ in "ab")
    whisper_padding.rewrite(*sampled)
    return [[ov.compile_model(graph, "CPU", EXACT) for graph in graphs] for graphs in (whole, sampled)]


def encoded(models, samples):
    from transformers import WhisperFeatureExtractor

    features = WhisperFeatureExtractor()(samples, sampling_rate=16_000, return_tensors="np").input_features
    return [encoder(features)[0] for encoder, _ in models]


def log_probabilities(decoder, states, ids):
    inputs = {"input_ids": np.array([ids]), "encoder_hidden_states": states, "beam_idx": np.zeros(1, np.int32)}
    logits = decoder.create_infer_request().infer(inputs)[0][0].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_a_full_window_is_read_as_before(models):
    whole, sampled = encoded(models, np.resize(trial_task().samples, 29 * 16_000))
    np.testing.assert_allclose(sampled, whole, atol=1e-3)


@pytest.mark.parametrize(("seconds", "noise"), [(0.8, 0), (3, 0.02), (9, 0)])
def test_a_short_clip_keeps_few_positions_and_gets_nearly_the_same_probabilities(models, seconds, noise):
    samples = np.resize(trial_task().samples, int(seconds * 16_000))
    whole, sampled = encoded(models, samples + np.random.default_rng(0).normal(0, noise, len(samples)))
    assert 50 * seconds < sampled.shape[1] <= 50 * seconds + 160
    (_, decoder), (_, rewritten), ids = *models, [*PROMPT]
    while len(ids) < 18 and (token := int(log_probabilities(decoder, whole, ids)[-1].argmax())) != END:
        ids.append(token)
    expected, got = log_probabilities(decoder, whole, ids), log_probabilities(rewritten, sampled, ids)
    divergence = (np.exp(expected) * (expected - got)).sum(axis=1).mean()
    assert divergence < 0.15


def test_the_decoder_counts_a_sampled_position_as_often_as_those_that_it_stands_for(models):
    counts = [1] * 212 + [20] * 64 + [1] * 8
    states = encoded(models, trial_task().samples)[0][:, : len(counts)].copy()
    (_, decoder), (_, rewritten) = models
    expected = log_probabilities(decoder, states.repeat(counts, axis=1), PROMPT)
    np.testing.assert_allclose(log_probabilities(rewritten, states, PROMPT), expected, atol=0.01)


@pytest.fixture
def wide(tmp_path):
    """whisper-tiny is too narrow to be rewritten, so this copy claims the width of whisper-base."""
    assert not whisper_padding.suits(ModelFolder(pulled("transcription")))
    folder = shutil.copytree(pulled("transcription"), tmp_path / "model", ignore=shutil.ignore_patterns(".*"))
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text("utf-8")) | {"d_model": 512}))
    assert whisper_padding.suits(ModelFolder(folder))
    return folder


def test_the_pipeline_hears_with_the_copy_and_times_words_as_without_it(wide):
    def words(**properties):
        backend = load_backend(Load.alone(ModelSettings("m", wide, SPEECH_TO_TEXT, "CPU", EXACT | properties)))
        [heard] = backend.complete([replace(trial_task(), aligns=True)])
        return heard.text.replace(",", ""), [word.end for word in heard.words[:-1]]

    _, ends = words(EXECUTION_MODE_HINT="ACCURACY")
    assert not (wide / ".sampled-padding").exists()
    assert words() == (SAID, pytest.approx(ends, abs=0.2))
    assert (wide / ".sampled-padding").exists()


@pytest.mark.parametrize(("old", "new"), [("encoder_attn", "attention"), ('shape="?,?,384"', 'shape="?,1500,384"')])
def test_an_export_of_another_form_is_left_alone(wide, old, new):
    (wide / DECODER_GRAPH).write_text((wide / DECODER_GRAPH).read_text("utf-8").replace(old, new), "utf-8")
    assert not whisper_padding.suits(ModelFolder(wide))


def test_a_size_that_was_not_measured_is_left_alone(wide):
    config = wide / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text("utf-8")) | {"d_model": 1280}))
    assert not whisper_padding.suits(ModelFolder(wide))
