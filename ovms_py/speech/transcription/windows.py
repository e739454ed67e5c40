"""Where a recording holds speech, and how that is cut into the windows that Whisper reads.

Whisper makes words up for whatever is not speech, so it gets nothing else. The voice detector gives a probability for
each frame of 32 ms. A window is a list of frames, from which long pauses are left out. Lengths here are in frames.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy
from numpy.typing import NDArray

from ovms_py.engine.protocol import FRAME, SAMPLE_RATE, AlignedWord, Samples

Mask = NDArray[numpy.bool_]

_A_SECOND = SAMPLE_RATE / FRAME
# Whisper takes 30 seconds, but is faster with half that, and skips less.
_SHORTEST_WINDOW, _IDEAL_WINDOW, _LONGEST_WINDOW = (int(seconds * _A_SECOND) for seconds in (9, 15, 21))
_SHORTEST_HALF = int(2 * _A_SECOND)

_POSSIBLE, _LIKELY, _SURE = 0.3, 0.5, 0.9
_SURE_FRAMES, _SURE_REACH = 6, 16  # so many that are so close together are speech. Music has one or two
_NEAR = int(1.5 * _A_SECOND)  # to sure speech, where anything that may be speech counts
_SHORTEST_WORD = 4
_MARGIN = int(0.4 * _A_SECOND)  # around speech, as the detector misses soft starts and ends
_KEPT_PAUSE = int(2 * _A_SECOND)
_PAUSE = int(0.1 * _A_SECOND)  # a longer one ends an utterance


class Recording:
    def __init__(self, samples: Samples, probabilities: Samples) -> None:
        self.samples, self.probabilities = samples, probabilities
        sure = probabilities > _SURE
        self._is_near_speech = _count_near(sure & (_count_near(sure, _SURE_REACH) >= _SURE_FRAMES), _NEAR) > 0
        self.is_speech = self._is_near_speech & (probabilities > _POSSIBLE)

    def doubtful(self) -> Iterator["Window"]:
        """What may be music, or a word in noise. It is left out unless it is `accept`ed."""
        words = numpy.zeros_like(self.is_speech)
        for start, end in _runs((self.probabilities > _LIKELY) & ~self._is_near_speech):
            words[start:end] = end - start >= _SHORTEST_WORD
        for start, end in _runs(_count_near(words, _SURE_REACH) > 0):
            yield from Window(self, numpy.arange(start, end)).parts()

    def accept(self, window: "Window") -> None:
        self.is_speech[window.frames] = self.probabilities[window.frames] > _POSSIBLE

    def windows(self) -> Iterator["Window"]:
        kept = _count_near(self.is_speech, _MARGIN) > 0
        for start, end in _runs(~kept):
            kept[start:end] = start > 0 and end < len(kept) and end - start + 2 * _MARGIN <= _KEPT_PAUSE
        return _trimmed(Window(self, numpy.flatnonzero(kept)).parts())

    def no_speech_probability(self, start: float, end: float) -> float:
        first = min(int(start * _A_SECOND), len(self.probabilities) - 1)
        return 1 - float(self.probabilities[first : int(end * _A_SECOND) + 1].max())


@dataclass(frozen=True)
class Window:
    recording: Recording
    frames: NDArray[numpy.intp]

    @property
    def seconds(self) -> float:
        return len(self.frames) / _A_SECOND

    @property
    def speech_seconds(self) -> float:
        return int(self.recording.is_speech[self.frames].sum()) / _A_SECOND

    @property
    def is_divisible(self) -> bool:
        return len(self.frames) >= 3 * _SHORTEST_HALF

    def samples(self) -> Samples:
        stretches = numpy.split(self.frames, numpy.flatnonzero(numpy.diff(self.frames) > 1) + 1)
        joined = numpy.concatenate([self.recording.samples[at[0] * FRAME : (at[-1] + 1) * FRAME] for at in stretches])
        return numpy.pad(joined, (0, -len(joined) % FRAME))

    def parts(self) -> Iterator["Window"]:
        rest = self
        while len(rest.frames) > _LONGEST_WINDOW:
            last = min(_LONGEST_WINDOW, len(rest.frames) - _SHORTEST_HALF)
            part, rest = rest._cut_at_pause(_SHORTEST_WINDOW, last, _IDEAL_WINDOW)
            yield part
        yield rest

    def halves(self) -> list["Window"]:
        length = len(self.frames)
        least = max(_SHORTEST_HALF, length // 4)
        return list(_trimmed(self._cut_at_pause(least, length - least, ideal=length // 2)))

    def locate(self, words: Sequence[AlignedWord]) -> list[tuple[float, float]]:
        """Their times in the recording. Whisper's own stray into pauses, so each word is fitted to an utterance."""
        speech = numpy.flatnonzero(self.recording.is_speech[self.frames])
        pauses = numpy.flatnonzero(numpy.diff(self.frames[speech]) > _PAUSE)
        starts, ends = speech[[0, *pauses + 1]], speech[[*pauses, -1]] + 1
        spans = numpy.array([(word.start, word.end) for word in words]).reshape(-1, 2) * _A_SECOND
        overlaps = numpy.minimum(spans[:, 1:], ends) - numpy.maximum(spans[:, :1], starts)  # negative if apart
        utterances = [-1, *overlaps.argmax(axis=1), -1]
        for at, span in enumerate(spans):
            before, own, after = utterances[at : at + 3]
            span += (-_MARGIN * (own != before), _MARGIN * (own != after))
            span[:] = span.clip(starts[own], ends[own]) + self.frames[starts[own]] - starts[own]
        times = numpy.maximum.accumulate(spans.ravel() / _A_SECOND).clip(max=len(self.recording.samples) / SAMPLE_RATE)
        return [(start, end) for start, end in times.round(2).reshape(-1, 2).tolist()]

    def _cut_at_pause(self, first: int, last: int, ideal: int) -> tuple["Window", "Window"]:
        """In the longest pause between these frames, or else where it is quietest."""
        head = replace(self, frames=self.frames[: last + int(_A_SECOND)])
        voice = _smooth(self.recording.probabilities[head.frames], seconds=1)
        loudness = _smooth(head.samples().reshape(-1, FRAME).std(axis=1), seconds=0.25)
        distance = numpy.abs(numpy.arange(len(head.frames)) - ideal) / (last - first)
        cost = voice + loudness / (loudness.mean() + 1e-9) + 0.3 * distance
        cut = first + int(cost[first:last].argmin())
        return replace(self, frames=self.frames[:cut]), replace(self, frames=self.frames[cut:])


def _trimmed(windows: Iterable[Window]) -> Iterator[Window]:
    """Those with speech, less the pauses that a cut has left at their ends."""
    for window in windows:
        if len(speech := numpy.flatnonzero(window.recording.is_speech[window.frames])):
            yield replace(window, frames=window.frames[max(0, speech[0] - _MARGIN) : speech[-1] + 1 + _MARGIN])


def _runs(mask: Mask) -> list[list[int]]:
    """The start and end of each run of True."""
    return list(numpy.flatnonzero(numpy.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist())


def _count_near(mask: Mask, reach: int) -> NDArray[numpy.intp]:
    totals: NDArray[numpy.intp] = numpy.pad(mask, (reach + 1, reach)).cumsum()
    return totals[2 * reach + 1 :] - totals[: len(mask)]


def _smooth(values: Samples, seconds: float) -> NDArray[numpy.floating]:
    weights = numpy.hanning(int(seconds * _A_SECOND))
    return numpy.convolve(values, weights / weights.sum(), "same")
