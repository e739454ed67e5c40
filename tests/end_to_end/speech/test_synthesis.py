"""What the models say, and when: Kokoro as Whisper hears it, and SpeechT5 beside transformers."""

import shutil

import numpy
import pytest
import regex

from ovms_py.speech.synthesis.model import at_tempo, trimmed
from ovms_py.speech.synthesis.sentences import SENTENCE_PAUSE
from scripts.support.launcher import MODEL, serve_model
from scripts.support.processes import wait_until
from scripts.support.speech import KOKORO, WHISPER, wav
from tests.support.speech_miniatures import speecht5, speecht5_source

pytestmark = pytest.mark.slow

RATE = 24_000


def post(server, text, model=KOKORO, **fields):
    return server.http.post("/v1/audio/speech", json={"model": model, "input": text, "response_format": "pcm"} | fields)


def sound(server, text, **fields):
    return numpy.frombuffer(post(server, text, **fields).raise_for_status().content, "<i2").astype("f4") / 32768


def heard(server, samples, language):
    reply = server.openai.audio.transcriptions.create(model=WHISPER, file=wav(samples, RATE), language=language)
    return " ".join(regex.findall(r"\w+", reply.text.lower()))


def test_whisper_hears_a_chat_models_reply_which_begins_at_once(speech_server):
    samples = sound(speech_server, "**Good morning!** ☀️\n- It is 21°C in Zürich")
    assert heard(speech_server, samples, "en") == "good morning it is 21 degrees celsius in zurich"
    assert numpy.flatnonzero(abs(samples) > 0.01)[0] < 0.15 * RATE


def test_the_language_follows_the_voice(speech_server):
    assert heard(speech_server, sound(speech_server, "«Muchas gracias.»", voice="ef_dora"), "es") == "muchas gracias"


def test_nothing_to_say_is_a_short_silence_and_another_script_is_refused(speech_server):
    silence = sound(speech_server, "👍")
    assert 0 < len(silence) < RATE
    assert not silence.any()
    refusal = post(speech_server, "今日はいい天気ですね。", voice="jf_alpha")
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "input")


def test_a_long_text_lets_others_in_and_stops_when_its_client_leaves(speech_server):
    """All of it would take hours."""
    body = {"model": KOKORO, "input": "Go. " * 25_000, "response_format": "pcm"}
    with speech_server.http.stream("POST", "/v1/audio/speech", json=body) as reply:
        assert next(pieces := reply.iter_bytes())
        assert sound(speech_server, "Hi.").any()
        assert next(pieces)
    wait_until(lambda: speech_server.metric("ovms_current_graphs", name=KOKORO) == 0)


def test_speecht5_speaks_as_in_transformers_with_a_voice_and_at_a_speed(tmp_path):
    import torch
    import transformers

    folder, (source, vocoder) = shutil.copytree(speecht5(), tmp_path / "model"), speecht5_source()
    speaker = numpy.random.default_rng(0).normal(size=(1, 512)).astype("<f4")
    (folder / "voices").mkdir()
    speaker.tofile(folder / "voices" / "ann.bin")
    ids = transformers.SpeechT5Tokenizer.from_pretrained(source)("Go to two.", return_tensors="pt").input_ids
    with torch.no_grad():
        expected = transformers.SpeechT5ForTextToSpeech.from_pretrained(source).generate_speech(
            ids, torch.tensor(speaker), vocoder=transformers.SpeechT5HifiGan.from_pretrained(vocoder)
        )
    expected = numpy.pad(trimmed(expected.numpy(), 16_000), (0, round(SENTENCE_PAUSE * 16_000)))
    with serve_model(folder) as server:
        fields = [{"voice": "ann"}, {"voice": "alloy"}, {"voice": "ann", "speed": 2}, {"voice": "ann"}]
        own, other, fast, again = (sound(server, "Go to 2.", model=MODEL, **each) for each in fields)
    assert len(own) == pytest.approx(len(expected) * RATE / 16_000, abs=50)
    assert numpy.corrcoef(_lows(own, RATE), _lows(expected, 16_000))[0, 1] > 0.999
    assert numpy.corrcoef(_lows(other, RATE), _lows(expected, 16_000))[0, 1] < 0.99
    assert len(fast) == pytest.approx(len(own) / 2, rel=0.03)
    assert numpy.array_equal(own, again)


def _lows(samples, rate):
    """The first second below 6 kHz, at one rate, so that the server's resampling does not count."""
    return numpy.fft.irfft(numpy.fft.rfft(samples[:rate], norm="forward")[1:6000])


@pytest.mark.parametrize("tempo", [0.25, 0.9, 4])
def test_another_tempo_keeps_the_pitch(tempo):
    changed = at_tempo(numpy.sin(2 * numpy.pi * 220 * numpy.arange(2 * RATE) / RATE).astype("f4"), RATE, tempo)
    assert len(changed) == pytest.approx(2 * RATE / tempo, rel=0.05)
    assert abs(numpy.fft.rfft(changed)).argmax() * RATE / len(changed) == pytest.approx(220, abs=3)
