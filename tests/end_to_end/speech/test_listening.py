"""What whisper-tiny hears through the server, with the defaults that users get."""

import re

import jiwer
import numpy
import pytest

from scripts.support.speech import KOKORO, WHISPER, spoken, wav
from scripts.support.tested_models import TESTED

pytestmark = pytest.mark.slow

RATE = 16_000
SENTENCES = (
    "The train to the coast leaves early in the morning.",
    "Please bring a warm coat and a bottle of water.",
    "We will meet outside the station.",
)


def words(text):
    return re.findall(r"\w+", text.lower())


def error_rate(reference, text):
    return jiwer.wer(" ".join(words(reference)), " ".join(words(text)))


def silence(seconds):
    return numpy.zeros(int(seconds * RATE), numpy.float32)


def hiss(length, level):
    return numpy.random.default_rng(0).normal(0, level, length)


def joined(texts, pause):
    """The samples, and the times between which each text is heard."""
    parts, spans = [], []
    for text in texts:
        start = pause + sum(map(len, parts)) / RATE
        spans.append(start + numpy.flatnonzero(abs(said := spoken(text)) > 0.01)[[0, -1]] / RATE)
        parts += [silence(pause), said]
    return numpy.concatenate(parts), spans


@pytest.fixture
def hear(speech_server):
    def hear(samples, **fields):
        return speech_server.openai.audio.transcriptions.create(model=WHISPER, file=("a.wav", wav(samples)), **fields)

    return hear


def timed(hear, samples):
    return hear(samples, response_format="verbose_json", timestamp_granularities=["segment", "word"])


def sounds():
    time = numpy.arange(8 * RATE) / RATE
    notes = 220 * 2 ** (numpy.random.default_rng(0).choice([0, 2, 4, 7, 9, 12], 24) / 12)
    pitch = notes[(time * 3).astype(int)] * (1 + 0.02 * numpy.sin(2 * numpy.pi * 6 * time))

    def harmonics(phase):
        return sum(numpy.sin(2 * numpy.pi * number * phase) / number for number in range(1, 12))

    return {
        "silence": 0 * time,
        "hiss": hiss(len(time), 1),
        "hum": harmonics(50 * time) * (time > 1),
        "beeps": numpy.sin(2 * numpy.pi * 1000 * time) * (time % 0.6 < 0.25),
        "sweep": numpy.sin(2 * numpy.pi * (100 * time + 150 * time**2)) * (time > 1),
        "clicks": 3.0 * (hiss(len(time), 1) > 3.4),
        "melody": harmonics(pitch.cumsum() / RATE) * numpy.exp(-4 * (time % (1 / 3))),
    }


@pytest.mark.parametrize("level", [0.002, 0.25])
def test_sounds_give_no_words(hear, level):
    heard = {name: hear(level * sound, prompt="Unlock the door.").text for name, sound in sounds().items()}
    assert heard == dict.fromkeys(heard, "")


@pytest.mark.parametrize(("gain", "noise"), [(1, 0), (0.005, 0), (1, 0.01)])
def test_one_word_is_heard_though_it_is_quiet_or_noisy(hear, gain, noise):
    samples = numpy.concatenate([silence(3), spoken("Stop."), silence(3)])
    assert words(hear(gain * samples + hiss(len(samples), noise)).text) == ["stop"]


def test_long_pauses_give_no_words_and_times_are_those_of_the_recording(hear):
    samples, spans = joined(SENTENCES, pause=40)
    reply = timed(hear, samples + hiss(len(samples), 0.002))
    assert [words(segment.text) for segment in reply.segments] == list(map(words, SENTENCES))
    assert numpy.allclose([(segment.start, segment.end) for segment in reply.segments], spans, rtol=0, atol=0.3)
    assert [word.word for word in reply.words] == reply.text.split()
    assert (numpy.diff([time for word in reply.words for time in (word.start, word.end)]) >= 0).all()


def test_no_word_is_lost_or_doubled_between_windows_and_a_stream_says_the_same(hear):
    """Left alone, Whisper loses count of sentences that recur."""
    samples, _ = joined(texts := SENTENCES * 4 + SENTENCES[2:] * 8, pause=0)
    text, (*deltas, done) = hear(samples).text, hear(samples, stream=True)
    assert len(samples) > 45 * RATE and len(words(text)) == len(words(" ".join(texts)))
    assert error_rate(" ".join(texts), text) < 0.03
    assert "".join(event.delta for event in deltas) == done.text == text and len(deltas) > 2


def test_a_command_gets_its_turn_during_a_long_recording_whose_work_stops_with_its_client(speech_server, hear):
    def written():
        return speech_server.metric("ovms_generated_tokens_total", name=WHISPER)

    before = written()
    samples, _ = joined(texts := SENTENCES * 40, pause=0)
    with hear(samples, stream=True) as stream:
        next(stream)
        assert words(hear(spoken("Stop.")).text) == ["stop"]
    hear(spoken("Stop."))
    after = written()
    hear(spoken("Stop."))  # between its jobs, the recording would get a turn
    assert 0 < written() - after < 5 and after - before < len(words(" ".join(texts))) / 2


class Reference:
    """transformers' Whisper, in float32, on the whole recording."""

    def __init__(self):
        import transformers  # slow to import

        name = TESTED["transcription"]
        self._processor = transformers.WhisperProcessor.from_pretrained(name)
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="eager")
        self.tokenizer = self._processor.tokenizer

    def _inputs(self, samples):
        return self._processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)

    def generate(self, samples, **options):
        return self._model.generate(**self._inputs(samples), **options)

    def text(self, samples, **options):
        return self.tokenizer.decode(self.generate(samples, **options)[0], skip_special_tokens=True)

    def language(self, samples):
        return self.tokenizer.decode(self._model.detect_language(self._inputs(samples).input_features)).strip("<|>")


@pytest.fixture(scope="module")
def reference():
    return Reference()


def test_text_and_times_are_those_of_transformers(hear, reference):
    samples, _ = joined(SENTENCES, pause=0.1)
    reply = timed(hear, samples)
    expected = reference.generate(samples, language="en", return_token_timestamps=True)
    tokens = reference.tokenizer.convert_ids_to_tokens(expected["sequences"][0])
    assert words(reply.text) == words(reference.tokenizer.decode(expected["sequences"][0], skip_special_tokens=True))
    # A token's time is its end. In this tokenizer's spelling, a word begins with Ġ.
    starts = [float(expected["token_timestamps"][0][at - 1]) for at, token in enumerate(tokens) if token[0] == "Ġ"]
    errors = numpy.abs(numpy.subtract([word.start for word in reply.words], starts))
    # Not all: there a sentence's first word takes in the pause before it.
    assert numpy.median(errors) < 0.05 and numpy.quantile(errors, 0.8) < 0.2

    # Whisper's own timestamps take in the pauses too, and are often whole seconds.
    (segments,) = reference.generate(samples, language="en", return_timestamps=True, return_segments=True)["segments"]
    for own, segment in zip(reply.segments, segments, strict=True):
        assert words(own.text) == words(reference.tokenizer.decode(segment["tokens"], skip_special_tokens=True))
        assert segment["start"] - 0.7 < own.start < own.end < segment["end"] + 0.7


def test_language_translation_and_prompt_are_those_of_transformers(speech_server, hear, reference):
    audio = speech_server.openai.audio
    said = audio.speech.create(
        model=KOKORO, voice="ef_dora", input="Hola, buenos días. Mi casa es muy grande.", response_format="pcm"
    )
    sound = numpy.frombuffer(said.content, "<i2") / 2**15
    spanish = numpy.fft.irfft(numpy.fft.rfft(sound, norm="forward"), len(sound) * RATE // 24_000, norm="forward")
    reply = hear(spanish, response_format="verbose_json")
    assert (reply.language, reference.language(spanish)) == ("spanish", "es")
    assert words(reply.text) == words(reference.text(spanish)) and "mi casa es muy grande" in reply.text.lower()
    english = audio.translations.create(model=WHISPER, file=("a.wav", wav(spanish))).text
    assert words(english) == words(reference.text(spanish, task="translate")) and "house" in english

    samples, prompt = spoken(SENTENCES[2]), "all of this is written in small letters and so is this"
    expected = reference.text(samples, language="en", prompt_ids=reference.tokenizer.get_prompt_ids(prompt, "pt"))
    prompted, plain = hear(samples, language="en-GB", prompt=prompt).text, hear(samples).text
    assert words(prompted) == words(expected) and prompted.islower() and expected.islower() and not plain.islower()
