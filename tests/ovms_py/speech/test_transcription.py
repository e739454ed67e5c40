"""What the server does about Whisper's faults. A script stands in for the worker, which cannot be made to have them."""

import asyncio
from contextlib import aclosing

import numpy
import pytest

from ovms_py.engine.protocol import (
    FRAME,
    SAMPLE_RATE,
    DetectVoice,
    Heard,
    Limits,
    PartialText,
    Transcribe,
    VoiceActivity,
)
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

    def __init__(self, texts, certainty=0.99, max_running=1):
        self.texts, self.tasks, self._certainty = list(texts), [], certainty
        self.limits = Limits("CPU", "speech", max_running)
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


class Uneven(Scripted):
    """Every other window takes longer. Each is heard as its number."""

    def __init__(self):
        super().__init__([], max_running=2)
        self.running, self.most_running = 0, 0

    async def outputs(self, task, *, is_first):
        if isinstance(task, Transcribe):
            self.texts.append(" ".join(f" Window {len(self.tasks)}, part {part}." for part in range(20)))
        (output,) = [output async for output in super().outputs(task, is_first=is_first)]
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            for _ in range(1 + 20 * (len(self.tasks) % 2)):
                await asyncio.sleep(0)
        finally:
            self.running -= 1
        yield output


@pytest.mark.parametrize(("seconds", "most_running"), [(45, 1), (180, 2)])
def test_a_long_recordings_windows_are_read_two_at_a_time_and_sent_in_order(seconds, most_running):
    deltas = (model := Uneven()).deltas(seconds, prompt="Ahoy")
    assert [int(delta.split()[1].rstrip(",")) for delta in deltas] == list(range(len(model.tasks)))
    assert model.most_running == most_running
    assert {(task.prompt, task.is_parallel) for task in model.tasks} == {("Ahoy", most_running > 1)}


def test_the_first_window_decides_the_language_before_any_other_is_read():
    model = Uneven()
    model._languages = Languages({"lang_to_id": {"<|en|>": 1, "<|de|>": 2}})
    model.deltas(180)
    first, *others = [(task.language, task.is_parallel) for task in model.tasks]
    assert (first, set(others)) == ((None, False), {("en", True)})


def test_closing_a_stream_ends_the_windows_that_are_read_ahead():
    async def leave(model):
        async with aclosing(model.stream(numpy.zeros(600 * SAMPLE_RATE, numpy.float32), TranscriptionRequest())) as it:
            await anext(it)
            assert model.running
        assert not model.running and len(asyncio.all_tasks()) == 1

    asyncio.run(leave(model := Uneven()))
    assert len(model.tasks) <= 4
