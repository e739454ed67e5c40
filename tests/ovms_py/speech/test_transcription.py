"""What the server does about Whisper's faults. A script stands in for the worker, which cannot be made to have them."""

import asyncio

import numpy
import pytest

from ovms_py.engine.protocol import FRAME, SAMPLE_RATE, DetectVoice, Heard, PartialText, VoiceActivity
from ovms_py.kinds import SPEECH_TO_TEXT
from ovms_py.speech.transcription.languages import Languages
from ovms_py.speech.transcription.model import TranscriptionModel, TranscriptionRequest

FIRST, SECOND = (
    " The first speaker talks of boats and of the weather at sea.",
    " The second one answers in kind, at length.",
)
LOOP = " Thank you." * 20


class Scripted(TranscriptionModel):
    """Hears speech with this `certainty` throughout, and gives `texts` in turn."""

    def __init__(self, texts, certainty=0.99):
        self.texts, self.tasks, self._certainty = list(texts), [], certainty
        self.settings, self.engine, self._languages = SPEECH_TO_TEXT, self, Languages({"is_multilingual": False})

    def available(self):
        return self

    def check_queue(self):
        pass

    async def outputs(self, task, *, is_first):
        if isinstance(task, DetectVoice):
            yield VoiceActivity(numpy.full(-(-len(task.samples) // FRAME), self._certainty))
            return
        self.tasks.append(task)
        for letter in (text := self.texts.pop(0)) * task.streams:
            yield PartialText(letter)
        yield Heard(text, len(text), "en", is_whole=True)

    def deltas(self, seconds, **request):
        async def collect():
            samples = numpy.zeros(seconds * SAMPLE_RATE, numpy.float32)
            return [piece async for piece in self.stream(samples, TranscriptionRequest(**request))]

        *deltas, transcript = asyncio.run(collect())
        assert "".join(deltas) == transcript.text and not self.texts
        return deltas


@pytest.mark.parametrize("fault", [FIRST, SECOND, FIRST + LOOP, ""])
def test_a_window_that_skips_or_loops_is_read_again_in_halves_before_any_of_it_is_sent(fault):
    model = Scripted([fault, FIRST, SECOND])
    assert model.deltas(7, prompt="Ahoy") == [(FIRST + SECOND).strip()]
    assert [task.prompt for task in model.tasks] == ["Ahoy", "", ""]


def test_a_slow_speaker_keeps_the_first_reading():
    assert Scripted([" Zoë, slowly.", " Zoe.", " Slowly."]).deltas(7, prompt="Zoë") == ["Zoë, slowly."]


def test_a_command_streams_word_by_word_up_to_a_loop():
    assert Scripted([" Open the door." + LOOP]).deltas(3) == ["Open", " the", " door.", " Thank", " you."]


def test_a_repetition_that_there_was_time_to_say_stays():
    assert "".join(Scripted([" Go on." * 14]).deltas(5)) == ("Go on. " * 14).strip()


@pytest.mark.parametrize(("texts", "said"), [([" (upbeat"], []), ([" ♪"], []), ([" Stop", " Stop."], ["Stop."])])
def test_a_sound_in_doubt_is_speech_unless_whisper_names_it(texts, said):
    assert Scripted(texts, certainty=0.7).deltas(1) == said
