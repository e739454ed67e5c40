"""A loaded model that turns speech into text.

A recording goes to the worker in short jobs, no more at once than it runs, so that other requests get their turn in
between: first to find its speech, and then to transcribe that window by window.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import numpy

from ovms_py.engine.protocol import (
    FRAME,
    SAMPLE_RATE,
    DetectVoice,
    Heard,
    Output,
    PartialText,
    Samples,
    Transcribe,
    VoiceActivity,
)
from ovms_py.kinds import SPEECH_TO_TEXT
from ovms_py.memory import MemoryShare
from ovms_py.serving.metrics import RequestMeter
from ovms_py.serving.model import Model, ModelVersion
from ovms_py.settings import ServerSettings
from ovms_py.speech.audio.decoding import Decoder
from ovms_py.speech.extra import require_extra
from ovms_py.speech.transcription.languages import Languages
from ovms_py.speech.transcription.repetition import Draft, as_new_word
from ovms_py.speech.transcription.transcript import Segment, Transcript, Word, phrases
from ovms_py.speech.transcription.windows import Recording, Window

_BLOCK, _LEAD_IN = 2048 * FRAME, 64 * FRAME  # of a job for the voice detector, which starts each afresh
_MOST_PROMPT = 4000  # characters, which is more than Whisper can take
_MOST_CHARACTERS_A_SECOND = 30
_USUAL_PACE = 17.0  # bytes of text for a second of speech, until the recording has shown its own
_SPARSE = 0.8  # of that pace, below which words may be missing
_FULLER = 1.1  # by so much a second reading shows that they were
_FEWEST_PARALLEL = 6  # windows. The last runs alone on its share of the cores, so fewer gain nothing
_AHEAD = 4  # windows that are read, or wait for their turn, so that a slow one holds up no other
_SOUND_MARKS = ("(", "[", "*", "♪", "♫")  # as in "(upbeat music)"

_Reading = tuple[Window, Heard]


@dataclass(frozen=True)
class TranscriptionRequest:
    language: str | None = None  # as the client spelled it
    translate: bool = False  # into English
    prompt: str = ""
    temperature: float = 0.0
    timestamps: bool = False  # of segments and words


class TranscriptionModel(Model):
    kind = SPEECH_TO_TEXT

    def __init__(self, version: ModelVersion, server: ServerSettings) -> None:
        super().__init__(version, server)
        self.decoder = Decoder()

    async def start(self, memory: MemoryShare) -> None:
        require_extra(self.settings.name)
        self._languages = Languages(await asyncio.to_thread(lambda: self.version.folder.generation_config))
        await super().start(memory)
        self.decoder.start()

    async def aclose(self) -> None:
        await asyncio.gather(super().aclose(), self.decoder.aclose())

    def check(self, request: TranscriptionRequest) -> None:
        """Raises RequestError for what can be refused before the audio is decoded."""
        self._languages.choose(request.language)
        self.engine.available().check_queue()

    async def transcribe(self, samples: Samples, request: TranscriptionRequest) -> Transcript:
        *_, transcript = [event async for event in self._events(samples, request, stream=False)]
        assert isinstance(transcript, Transcript)
        return transcript

    def stream(self, samples: Samples, request: TranscriptionRequest) -> AsyncGenerator[str | Transcript, None]:
        """Pieces of text, and last the transcript that they join to. Closing it stops the work."""
        return self._events(samples, request, stream=True)

    async def _events(
        self, samples: Samples, request: TranscriptionRequest, *, stream: bool
    ) -> AsyncGenerator[str | Transcript, None]:
        with RequestMeter(self.settings.name, stream=stream) as meter:
            language = self._languages.choose(request.language)
            self.engine.available().check_queue()
            meter.accept(0)
            recording = await self._find_speech(samples)
            meter.count_audio(duration := len(samples) / SAMPLE_RATE)
            reader, texts = _Reader(self, meter, replace(request, language=language), stream), list[str]()
            windows = await asyncio.to_thread(lambda: list(recording.windows()))
            async with aclosing(reader.read(windows)) as pieces:
                async for piece in pieces:
                    if piece := piece if texts else piece.lstrip():
                        texts.append(piece)
                        meter.responses += 1
                        yield piece
        yield Transcript("".join(texts), reader.language or "", duration, reader.segments, meter.generated_tokens)

    async def _find_speech(self, samples: Samples) -> Recording:
        blocks = [numpy.zeros(0, numpy.float32)]
        for start in range(0, len(samples), _BLOCK):
            lead_in = min(start, _LEAD_IN)
            activity = await self.run(DetectVoice(samples[start - lead_in : start + _BLOCK]), is_first=not start)
            assert isinstance(activity, VoiceActivity)
            blocks.append(activity.probabilities[lead_in // FRAME :])
        recording = Recording(samples, numpy.concatenate(blocks))
        # Whisper has the last word on what is in doubt. If it is free to, it names a sound, as subtitles do.
        for window in recording.doubtful():
            heard = await self.run(Transcribe(window.samples(), "en", names_sounds=True, max_tokens=2), is_first=False)
            assert isinstance(heard, Heard)
            if heard.text.strip() and not heard.text.lstrip().startswith(_SOUND_MARKS):
                recording.accept(window)
        return recording


class _Reader:
    """Reads the windows of one recording. None is prompted with the text of another, which would spread a fault.

    Whisper may loop, or skip a sentence, most often where the speaker changes. Such a window is read again, in halves
    and without the prompt. So its text is sent only once it is checked, unless there is no other way to read it.
    """

    def __init__(self, model: Model, meter: RequestMeter, request: TranscriptionRequest, streams: bool) -> None:
        self.language = request.language  # or else that of the first window
        self.segments: list[Segment] = []
        self._model, self._meter, self._request, self._streams = model, meter, request, streams
        self._prompt = request.prompt[-_MOST_PROMPT:].encode(errors="ignore").decode().strip()
        self._pace = _USUAL_PACE
        self._max_running, self._is_parallel = model.engine.available().limits.max_running, False
        self._turns = asyncio.Semaphore(self._max_running)

    async def read(self, windows: list[Window]) -> AsyncGenerator[str, None]:
        """Several at a time if there are many, once their language is known."""
        while windows and not (self._max_running > 1 and self.language and len(windows) >= _FEWEST_PARALLEL):
            async with aclosing(self._read_alone(windows.pop(0))) as pieces:
                async for piece in pieces:
                    yield piece
        self._is_parallel, ahead = True, deque[asyncio.Task[Heard]]()
        try:
            for at, window in enumerate(windows):
                for later in windows[at + len(ahead) : at + _AHEAD]:
                    ahead.append(asyncio.create_task(self._hear(later, self._prompt)))
                yield await self._checked(window, await ahead.popleft())
        finally:
            for reading in ahead:
                reading.cancel()
            await asyncio.gather(*ahead, return_exceptions=True)

    async def _read_alone(self, window: Window) -> AsyncGenerator[str, None]:
        draft, sent = Draft(), ""
        is_live = self._streams and not (self._prompt or window.is_divisible)
        task = replace(self._task(window), prompt=self._prompt, streams=is_live)
        async with aclosing(self._model.outputs(task, is_first=False)) as outputs:
            async for output in outputs:
                if isinstance(output, PartialText):
                    draft.add(output.text)
                    yield draft.settled[len(sent) :]
                    sent = draft.settled
        yield (await self._checked(window, self._count(output)))[len(sent) :]

    async def _hear(self, window: Window, prompt: str = "") -> Heard:
        async with self._turns:
            task = replace(self._task(window), prompt=prompt, is_parallel=self._is_parallel)
            return self._count(await self._model.run(task, is_first=False))

    async def _checked(self, window: Window, heard: Heard) -> str:
        readings = await self._mended(window, heard, was_prompted=bool(self._prompt))
        if window.is_divisible:
            self._pace = (self._pace + _size(readings) / window.speech_seconds) / 2
        if self._request.timestamps:
            self._add_segments(readings)
        return "".join(as_new_word(heard.text).rstrip() for _, heard in readings)

    async def _mended(self, window: Window, heard: Heard, *, was_prompted: bool = False) -> list[_Reading]:
        first = [(window, _without_loop(heard, window))]
        draft = Draft(heard.text)
        is_broken = not (heard.is_whole and heard.text.strip()) or draft.loops
        may_lack_words = draft.repeats or _size(first) < _SPARSE * self._pace * (window.speech_seconds - 1)
        if not (is_broken or may_lack_words) or not (window.is_divisible or was_prompted):
            return first
        second = []
        for part in window.halves() if window.is_divisible else [window]:
            second += await self._mended(part, await self._hear(part))
        return second if is_broken or _size(second) > _FULLER * _size(first) else first

    def _task(self, window: Window) -> Transcribe:
        request = self._request
        return Transcribe(
            window.samples(),
            self.language,
            request.translate,
            temperature=request.temperature,
            aligns=request.timestamps,
        )

    def _count(self, heard: Output) -> Heard:
        assert isinstance(heard, Heard)
        self.language = self.language or heard.language
        self._meter.count_output(heard.tokens, 0)
        return heard

    def _add_segments(self, readings: Sequence[_Reading]) -> None:
        for window, heard in readings:
            aligned = [word for word in heard.words if word.text]
            words = (
                Word(word.text if at else as_new_word(word.text), *times, word.tokens)
                for at, (word, times) in enumerate(zip(aligned, window.locate(aligned), strict=True))
            )
            for phrase in phrases(words):
                silence = window.recording.no_speech_probability(phrase[0].start, phrase[-1].end)
                self.segments.append(Segment(phrase, self._request.temperature, silence))


def _size(readings: Sequence[_Reading]) -> int:
    return sum(len(heard.text.encode()) for _, heard in readings)


def _without_loop(heard: Heard, window: Window) -> Heard:
    """People repeat themselves too, so a repetition stays if there was time to say it."""
    draft = Draft(heard.text)
    if not draft.loops or (heard.is_whole and len(heard.text) <= _MOST_CHARACTERS_A_SECOND * window.seconds):
        return heard
    ends = itertools.accumulate(len(word.text) for word in heard.words)
    words = [word for word, end in zip(heard.words, ends, strict=True) if end <= len(draft.until_loop)]
    return replace(heard, text=draft.until_loop, words=words)
