"""The conversion of speech models and its checks, with the stages run in this process."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import huggingface_hub
import numpy
import pytest

from ovms_py.kinds import SPEECH_TO_TEXT, TEXT_TO_SPEECH
from ovms_py.model_files.provenance import read_provenance
from ovms_py.model_files.text import read_json
from ovms_py.repository.export.speech import compare, samples, whisper
from scripts.support.speech import spoken
from scripts.support.tested_models import TESTED, pulled
from tests.support.speech_miniatures import conversion_of, convert, speecht5, speecht5_conversion

pytestmark = pytest.mark.slow


def with_reference(conversion):
    from ovms_py.repository.export.speech.reference import save_reference

    save_reference(conversion)
    return conversion


def outcomes(conversion):
    return {check.name: check.outcome for check in compare.compare(conversion)}


def damaged(conversion, folder, graph, part):
    """A copy in which the matrices that have `part` in their names are reversed."""
    folder = shutil.copytree(conversion.output, folder / "output")
    shutil.copytree(conversion.scratch, folder.with_name("scratch"))
    weights, changed = numpy.fromfile(folder / f"openvino_{graph}.bin", numpy.uint8), 0
    for layer in ElementTree.parse(folder / f"openvino_{graph}.xml").iterfind(".//layer[@type='Const']"):
        about = layer.find("data").attrib
        shape = [int(size) for size in about["shape"].split(",") if size]
        if part in layer.get("name") and len(shape) > 1 and min(shape[:2]) > 1:
            rows = weights[int(about["offset"]) :][: int(about["size"])].reshape(shape[0], -1)
            rows[:], changed = rows[::-1].copy(), changed + 1
    assert changed
    weights.tofile(folder / f"openvino_{graph}.bin")
    return replace(conversion, output=folder)


@pytest.fixture(scope="module")
def real_whisper(tmp_path_factory):
    """The tests' whisper-tiny, judged by the most lenient limits."""
    source = huggingface_hub.snapshot_download(TESTED["transcription"], allow_patterns=["*.json", "model.safetensors"])
    output = shutil.copytree(pulled("transcription"), tmp_path_factory.mktemp("whisper") / "output")
    return with_reference(conversion_of(SPEECH_TO_TEXT, Path(source), output, "int4"))


@pytest.mark.parametrize(("role", "check"), [("transcription", "next tokens"), ("speech", "sound")])
def test_a_pull_checks_a_real_model_and_tries_its_pipeline(role, check):
    checks = read_provenance(pulled(role)).checks
    assert [(each.name, each.outcome) for each in checks] == [(check, "passed"), ("pipeline", "passed")]
    assert "not known to understand" not in checks[1].detail


@pytest.mark.parametrize(("graph", "part"), [("encoder_model", "layers.3."), ("decoder_model", "encoder_attn.k_proj")])
def test_a_whisper_that_cannot_hear_fails(real_whisper, tmp_path, graph, part):
    assert outcomes(damaged(real_whisper, tmp_path, graph, part)) == {"next tokens": "failed"}


def test_a_whisper_whose_settings_hide_its_words_fails(real_whisper, tmp_path):
    output = shutil.copytree(real_whisper.output, real_whisper.output.with_name("other"))
    words = samples.Reference.load(real_whisper).values["words"].ravel().tolist()
    settings = read_json(output / "generation_config.json")
    (output / "generation_config.json").write_text(
        json.dumps(settings | {"suppress_tokens": [*words, *range(256, 9000)]})
    )
    assert outcomes(replace(real_whisper, output=output)) == {"next tokens": "passed", "pipeline": "failed"}


def test_a_checkpoint_shaped_like_turbo_gets_the_settings_that_it_lacks(tmp_path):
    from scripts.support.miniature_speech import save_whisper

    save_whisper(tmp_path / "source", pulled("transcription"), num_mel_bins=128, decoder_layers=1)
    shutil.copytree(pulled("transcription") / "data", tmp_path / "output/data")  # the voice detector, as a pull adds it
    convert(conversion := conversion_of(SPEECH_TO_TEXT, tmp_path / "source", tmp_path / "output"))
    assert outcomes(with_reference(conversion)) == {"next tokens": "passed", "pipeline": "passed"}


def test_settings_are_completed_as_openai_published_them(tmp_path):
    published = read_json(pulled("transcription") / "generation_config.json")
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(pulled("transcription") / name, tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"lang_to_id": None}))
    whisper.complete_settings(tmp_path)
    completed = read_json(tmp_path / "generation_config.json")
    assert {"lang_to_id", "task_to_id", "no_timestamps_token_id", "prev_sot_token_id"} <= completed.keys()
    assert completed.items() <= published.items()


def test_an_english_only_whisper_gets_no_languages(tmp_path):
    shutil.copy(pulled("transcription") / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 51864}))
    whisper.complete_settings(tmp_path)
    completed = read_json(tmp_path / "generation_config.json")
    assert completed["is_multilingual"] is False
    assert "lang_to_id" not in completed


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    output = shutil.copytree(speecht5(0.5), tmp_path_factory.mktemp("speecht5") / "output")
    return with_reference(speecht5_conversion(output, 0.5))


def test_speecht5_agrees_with_transformers(miniature):
    checks = {check.name: check for check in compare.compare(miniature)}
    assert {check.outcome for check in checks.values()} == {"passed"}
    assert [checks[name].detail[:16] for name in ("spectrogram", "sound")] == ["divergence 0.000"] * 2


@pytest.mark.parametrize(
    ("graph", "part", "check"),
    [
        ("encoder_model", "weight", "spectrogram"),
        ("decoder_model", "prenet.layers", "spectrogram"),
        ("postnet", "", "spectrogram"),
        ("vocoder", "upsampler", "sound"),
    ],
)
def test_damage_to_any_graph_of_speecht5_fails(miniature, tmp_path, graph, part, check):
    found = outcomes(damaged(miniature, tmp_path, graph, part))
    assert [name for name in found if found[name] != "passed"] == [check]


def test_kokoro_from_onnx_is_as_loud_as_on_onnx_runtime():
    """A wrong phase in its STFT gives 0.072, which a comparison with its own graph on OpenVINO cannot notice."""
    graph = compare._compiled(pulled("speech") / "openvino_model.xml")
    assert graph(samples.kokoro_inputs(pulled("speech")))[0].std() == pytest.approx(0.0866, rel=0.08)


def test_sounds_agree_despite_a_slight_delay_but_not_in_other_words_or_another_voice(tmp_path):
    conversion = conversion_of(TEXT_TO_SPEECH, pulled("speech"), tmp_path / "output")
    said = spoken(samples.TEXT, rate=24_000)
    assert compare._same_sound(conversion, numpy.pad(said, (600, 0)), said)[0]
    for other in (spoken("He tells old tales.", rate=24_000), spoken(samples.TEXT, "af_bella", 24_000), 0 * said):
        assert not compare._same_sound(conversion, numpy.resize(other, said.shape), said)[0]
