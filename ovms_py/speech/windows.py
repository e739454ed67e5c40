"""Where a recording holds speech, and how that is cut into the windows that Whisper reads.

Whisper makes words up for whatever is not speech, so it gets nothing else. The voice detector gives a probability for
each frame of 32 ms. A window is a list of frames, from which long pauses are left out. Lengths here are in frames.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy
from numpy.typing import NDArray

from ovms_py.engine.protocol import FRAME, SAMPLE_RATE, Samples

Mask = NDArray[numpy.bool_]

_A_SECOND = SAMPLE_RATE / FRAME
_LONGEST_WINDOW = int(30 * _A_SECOND)
_SHORTEST_HALF = int(2 * _A_SECOND)

_POSSIBLE, _LIKELY, _SURE = 0.3, 0.5, 0.9
_SURE_FRAMES, _SURE_REACH = 6, 16  # so many that are so close together are speech. Music has one or two
_NEAR = int(1.5 * _A_SECOND)  # to sure speech, where anything that may be speech counts
_SHORTEST_WORD = 4
_MARGIN = int(0.4 * _A_SECOND)  # around speech, as the detector misses soft starts and ends
_KEPT_PAUSE = int(2 * _A_SECOND)
_PAUSE = int(0.25 * _A_SECOND)  # no word has a longer one inside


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
        return (part for part in Window(self, numpy.flatnonzero(kept)).parts() if part.speech_seconds)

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

    def samples(self) -> Samples:
        stretches = numpy.split(self.frames, numpy.flatnonzero(numpy.diff(self.frames) > 1) + 1)
        joined = numpy.concatenate([self.recording.samples[at[0] * FRAME : (at[-1] + 1) * FRAME] for at in stretches])
        return numpy.pad(joined, (0, -len(joined) % FRAME))

    def parts(self) -> Iterator["Window"]:
        """Each fits Whisper."""
        rest = self
        while len(rest.frames) > _LONGEST_WINDOW:
            last = min(_LONGEST_WINDOW, len(rest.frames) - _SHORTEST_HALF)
            part, rest = rest._cut_at_pause(_LONGEST_WINDOW // 2, last, ideal=last)
            yield part
        yield rest

    def halves(self) -> list["Window"]:
        """Empty if it is too short."""
        length = len(self.frames)
        if length < 3 * _SHORTEST_HALF:
            return []
        least = max(_SHORTEST_HALF, length // 4)
        return [half for half in self._cut_at_pause(least, length - least, ideal=length // 2) if half.speech_seconds]

    def locate(self, start: float, end: float) -> tuple[float, float]:
        """A word's times in the recording, from those in this window. Whisper's take in the pauses around it."""
        speech = numpy.flatnonzero(self.recording.is_speech[self.frames])
        first, last = start * _A_SECOND, end * _A_SECOND
        inside = speech[(speech + 1 > first) & (speech < last)]
        if not len(inside):
            inside = speech[[numpy.abs(speech + 0.5 - (first + last) / 2).argmin()]]
        word = max(numpy.split(inside, numpy.flatnonzero(numpy.diff(self.frames[inside]) > _PAUSE) + 1), key=len)
        times = (self.frames[word[0]] + numpy.clip([first, last], word[0], word[-1] + 1) - word[0]) / _A_SECOND
        start, end = times.clip(max=len(self.recording.samples) / SAMPLE_RATE).round(2).tolist()
        return start, end

    def _cut_at_pause(self, first: int, last: int, ideal: int) -> tuple["Window", "Window"]:
        """In the longest pause between these frames, or else where it is quietest."""
        head = replace(self, frames=self.frames[: last + _SURE_REACH])
        voice = _smooth(self.recording.probabilities[head.frames], 2 * _SURE_REACH)
        loudness = _smooth(head.samples().reshape(-1, FRAME).std(axis=1), 2 * _SHORTEST_WORD - 3)
        distance = numpy.abs(numpy.arange(len(head.frames)) - ideal) / (last - first)
        cost = voice + loudness / (loudness.mean() + 1e-9) + 0.3 * distance
        cut = first + int(cost[first:last].argmin())
        return replace(self, frames=self.frames[:cut]), replace(self, frames=self.frames[cut:])


def _runs(mask: Mask) -> list[list[int]]:
    """The start and end of each run of True."""
    return list(numpy.flatnonzero(numpy.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist())


def _count_near(mask: Mask, reach: int) -> NDArray[numpy.intp]:
    totals = numpy.pad(mask, (reach + 1, reach)).cumsum()
    return totals[2 * reach + 1 :] - totals[: len(mask)]


def _smooth(values: Samples, width: int) -> NDArray[numpy.floating]:
    weights = numpy.hanning(width)
    return numpy.convolve(values, weights / weights.sum(), "same")
