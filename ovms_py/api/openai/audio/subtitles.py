"""A transcript's segments as SubRip or WebVTT."""

import html
from collections.abc import Iterable

from ovms_py.speech.transcription.transcript import Segment


def srt(segments: Iterable[Segment]) -> str:
    """The format cannot escape anything, so only what would begin another cue is changed."""
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '→')}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def vtt(segments: Iterable[Segment]) -> str:
    cues = (f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n" for segment in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    return " --> ".join(_clock(seconds).replace(".", decimal_mark) for seconds in (segment.start, segment.end))


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
