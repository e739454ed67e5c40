"""A loaded model that speaks. Each phrase is a job, so sound begins after the first and requests take turns."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

import numpy
import regex

from ovms_py.engine.protocol import Samples, Sound, Speak
from ovms_py.errors import invalid
from ovms_py.kinds import TEXT_TO_SPEECH, describes_speecht5
from ovms_py.memory import MemoryShare
from ovms_py.model_files.voices import voices_of
from ovms_py.serving.metrics import RequestMeter
from ovms_py.serving.model import Model
from ovms_py.speech.extra import require_extra
from ovms_py.speech.synthesis.sentences import SENTENCE_PAUSE, Phrase, phrases

logger = logging.getLogger(__name__)


MAX_CHARACTERS = 100_000

_KOKORO_RATE, _SPEECHT5_RATE = 24_000, 16_000
_SLOWEST, _FASTEST = 0.1, 10.0  # whatever the graph allows
_KOKORO_SPEEDS = 0.8, 1.2  # its own; faster, it swallows sounds. The rest is done to the samples
_AUDIBLE = 0.01  # of the peak
_LEAD_IN, _FADE_OUT = 0.04, 0.08  # seconds that are kept around what is audible


class SpeechModel(Model):
    kind = TEXT_TO_SPEECH

    async def start(self, memory: MemoryShare) -> None:
        require_extra(self.settings.name)
        folder = self.version.folder
        self._is_kokoro = not describes_speecht5(folder.config)
        self.sample_rate = _KOKORO_RATE if self._is_kokoro else _SPEECHT5_RATE
        self.voices = await asyncio.to_thread(voices_of, folder, self.settings)
        for name, fault in self.voices.faults.items():
            logger.warning("%s lacks the voice %s, as its file %s.", self.settings.name, name, fault)
        await asyncio.to_thread(phrases, "1", "en")  # so that the first request waits for no import
        await super().start(memory)

    async def speak(
        self,
        text: str,
        *,
        voice: str | None = None,
        language: str | None = None,
        speed: float = 1.0,
        stream: bool = True,
    ) -> AsyncGenerator[Samples, None]:
        """Each phrase with its pause. Any refusal comes before the first. `stream` is a label for the metrics."""
        with RequestMeter(self.settings.name, stream=stream) as meter:
            self.engine.available().check_queue()
            self._check(text, speed)
            embedding, language = self.voices.choose(voice, language)
            parts = await self.tokenizing(lambda: self._phrases(text, language))
            meter.accept(0)
            own_speed = min(max(speed, _KOKORO_SPEEDS[0]), _KOKORO_SPEEDS[1]) if self._is_kokoro else 1.0

            async def sound_of(phrase: Phrase, *, is_first: bool) -> Samples:
                sound = await self.run(Speak(phrase.text, embedding, language, own_speed), is_first=is_first)
                assert isinstance(sound, Sound)
                samples = trimmed(numpy.frombuffer(sound.samples, numpy.float32), self.sample_rate)
                if speed != own_speed:
                    samples = await asyncio.to_thread(at_tempo, samples, self.sample_rate, speed / own_speed)
                return numpy.concatenate([samples.clip(-1, 1), self._silence(phrase.pause / speed)])

            if not parts:
                yield self._silence(SENTENCE_PAUSE)
                return
            coming = asyncio.create_task(sound_of(parts[0], is_first=True))
            try:
                for following in (*parts[1:], None):
                    samples = await coming
                    if following:  # the worker makes it while the client gets this one
                        coming = asyncio.create_task(sound_of(following, is_first=False))
                    meter.count_audio(len(samples) / self.sample_rate)
                    yield samples
            finally:
                if not coming.cancel() and not coming.cancelled():
                    coming.exception()  # or asyncio would log a failure that nobody waits for

    def _check(self, text: str, speed: float) -> None:
        slowest, fastest = max(self.settings.speed_min, _SLOWEST), min(self.settings.speed_max, _FASTEST)
        if not slowest <= speed <= fastest:
            raise invalid("speed", f"must be between {slowest:g} and {fastest:g}.")
        if not text:
            raise invalid("input", "is empty.")
        if len(text) > MAX_CHARACTERS:
            raise invalid(
                "input", f"has {len(text):,} characters, and the most is {MAX_CHARACTERS:,}. Send it in parts."
            )

    def _phrases(self, text: str, language: str) -> Sequence[Phrase]:
        """A name in another script is read as well as can be. A whole text would be gibberish."""
        if self._is_kokoro or language.startswith("en"):
            scripts = r"\p{Latin}\p{Common}" + (r"\p{Devanagari}" if language == "hi" else "")
            letters = "".join(regex.findall(r"\p{L}+", text))
            if 2 * len(regex.sub(f"[{scripts}]+", "", letters)) > len(letters):
                raise invalid(
                    "input",
                    f"is mostly in a script that this model cannot read as {language}. "
                    "Kokoro reads Latin letters, and Devanagari with the language hi.",
                )
        return phrases(text, language)

    def _silence(self, seconds: float) -> Samples:
        return numpy.zeros(round(seconds * self.sample_rate), numpy.float32)


def trimmed(samples: Samples, rate: int) -> Samples:
    """Kokoro puts a third of a second of silence before each phrase, and half a second after it."""
    loudness = numpy.abs(samples)
    audible = numpy.flatnonzero(loudness > _AUDIBLE * loudness.max(initial=0))
    if not audible.size:
        return samples[:0]
    return samples[max(0, audible[0] - round(_LEAD_IN * rate)) : audible[-1] + round(_FADE_OUT * rate)]


def at_tempo(samples: Samples, rate: int, tempo: float) -> Samples:
    """Faster or slower, at the same pitch."""
    import av

    if not samples.size:
        return samples
    steps = math.ceil(abs(math.log2(tempo))) or 1  # FFmpeg's filter is good for a factor of two
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format="flt", layout="mono"),
        *(graph.add("atempo", f"{tempo ** (1 / steps):.6f}") for _ in range(steps)),
        graph.add("abuffersink"),
    ).configure()
    frame = av.AudioFrame.from_ndarray(samples[None].copy(), "flt", "mono")
    frame.sample_rate = rate
    graph.push(frame)
    graph.push(None)
    pieces = [samples[:0]]
    with suppress(av.EOFError):
        while isinstance(piece := graph.pull(), av.AudioFrame):
            pieces.append(piece.to_ndarray()[0].astype(numpy.float32))
    return numpy.concatenate(pieces)
