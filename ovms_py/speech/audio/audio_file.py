"""Reading an audio or video file with FFmpeg. Only the process that `decoding.py` starts imports this."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any, BinaryIO, cast

import av
import numpy as np

from ovms_py.engine.protocol import SAMPLE_RATE
from ovms_py.errors import InvalidRequest, invalid

_RATES = range(1000, 768_001)  # far outside these, the resampler alone takes gigabytes
_MAX_CHANNELS = 64  # the resampler's limit
# FFmpeg's names. None is a playlist, or anything else that leads to another file.
_CONTAINERS = "wav,w64,aiff,au,caf,mp3,aac,ogg,flac,amr,matroska,mov,asf,avi,mpeg,mpegts"
_WITH_A_CLOCK = ("ogg", "flac", "matroska", "mov", "asf", "mpeg", "mpegts")  # for the others, FFmpeg makes times up
_PIECE = 4 * SAMPLE_RATE
_LONGEST_PACKET = 100  # seconds. More is false: in a short Vorbis file, FFmpeg says that the last one lasts a day
_SHORTEST_GAP, _LONGEST_GAP = 0.2, 100  # seconds. Less is jitter or drift, and more is a clock that was set anew
_FRAGMENT_MARK = b"moof\0\0\0\x10mfhd"  # begins each fragment of an mp4
_LARGEST_FRAGMENT, _EMPTY_BOX = 2**25, 16  # bytes


class _Timeline:
    """How far the sound has come. Raises InvalidRequest past the limit."""

    def __init__(self, max_hours: int) -> None:
        self._max_hours, self._seconds, self._clock_ahead = max_hours, 0.0, 0.0

    def add(self, seconds: float) -> None:
        self._seconds += seconds
        if self._seconds > self._max_hours * 3600:
            message = f"file: the audio is longer than the limit of {self._max_hours} hours. Send it in parts"
            raise InvalidRequest(message, param="file", code="audio_too_long")

    def skip_to(self, packet: "av.Packet[av.AudioStream]") -> float:
        """The seconds that are missing before it: lost to damage, never recorded, or a video's start without sound."""
        container = cast("av.container.InputContainer", packet.stream.container)
        if packet.pts is None or container.format.name.partition(",")[0] not in _WITH_A_CLOCK:
            return 0
        start = (container.start_time or 0) / av.time_base + self._clock_ahead
        gap = packet.pts * float(packet.time_base or 0) - start - self._seconds
        if not _SHORTEST_GAP < gap <= _LONGEST_GAP:
            self._clock_ahead += max(0, gap)
            return 0
        self.add(gap)
        return gap


def read_samples(file: BinaryIO, max_hours: int) -> Iterator[bytes]:
    """Mono float32 at SAMPLE_RATE, in pieces. Raises InvalidRequest."""
    try:
        # A tiny file can hold days of silence, and its header need not say so. Adding up its packets is quick.
        timeline = _Timeline(max_hours)
        for packet in _packets(file):
            timeline.skip_to(packet)
            if (duration := (packet.duration or 0) * float(packet.time_base or 0)) <= _LONGEST_PACKET:
                timeline.add(duration)
        # Files that were joined can change their rate or their channels midway.
        for _, frames in groupby(_frames(file, max_hours), lambda it: (it.sample_rate, it.layout.name, it.format.name)):
            resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=_PIECE)
            for frame in frames:
                yield from map(_mono, resampler.resample(frame))
            yield from map(_mono, resampler.resample(None))
    except av.FFmpegError:
        raise _unreadable() from None


def _packets(file: BinaryIO) -> Iterator["av.Packet[av.AudioStream]"]:
    file.seek(0)
    allowed = {"format_whitelist": _CONTAINERS, "codec_whitelist": _audio_codecs(), "protocol_whitelist": "none"}
    with av.open(file, "r", container_options=allowed, metadata_errors="replace") as container:
        if not container.streams.audio:
            raise invalid("file", "it has no sound track. Send audio, or a video with sound")
        track = max(container.streams.audio, key=lambda it: av.stream.Disposition.default in it.disposition)
        if track.codec_context is None:
            raise _unreadable()
        size = reached = 0
        for packet in _demuxed(container):
            reached = max(reached, packet.pos or 0)  # not its end, as a damaged size can span the rest of the file
            if packet.stream is track:
                size += packet.size
                yield packet
        if track.frames and not size:  # its index lists sound that is lost, or that lies in another file
            raise _unreadable()
        if container.format.name.startswith("mov") and _has_fragment_after(reached, file):
            message = f"file: it is damaged after byte {reached}, and the rest cannot be read. Repair it, or cut it"
            raise InvalidRequest(message, param="file", code="invalid_audio")


def _demuxed(container: "av.container.InputContainer") -> Iterator["av.Packet[Any]"]:
    """The packets of all tracks. FFmpeg stops at a false header, but finds the next one if it is asked again."""
    has_advanced = True
    while has_advanced:
        has_advanced = False
        try:
            for packet in container.demux():
                has_advanced = True
                yield packet
            return
        except av.InvalidDataError:
            continue
        except av.FFmpegError:  # a file that is cut short ends here, but so does an Ogg that has more to say
            if container.format.name != "ogg":
                return
            message = "file: it joins recordings of different formats. Send each by itself"
            raise InvalidRequest(message, param="file", code="invalid_audio") from None


def _has_fragment_after(position: int, file: BinaryIO) -> bool:
    """One that is not empty. FFmpeg takes a damaged header in a fragmented mp4 for the end, and gives no error."""
    file.seek(position)
    header, _, samples = file.read(_LARGEST_FRAGMENT).partition(_FRAGMENT_MARK)[2].partition(b"mdat")
    return min(int.from_bytes(header[-4:]), len(samples)) > _EMPTY_BOX


def _frames(file: BinaryIO, max_hours: int) -> Iterator[av.AudioFrame]:
    """Damaged packets become silence, which keeps later times right, unless they are most of the file."""
    timeline, good, damaged = _Timeline(max_hours), 0, 0
    for packet in _packets(file):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames, damaged = [], damaged + 1
        good += bool(frames)
        if frames and (gap := timeline.skip_to(packet)):
            yield _silence(gap)
        for frame in frames:
            if frame.sample_rate not in _RATES or frame.layout.nb_channels > _MAX_CHANNELS:
                limits = f"{_RATES[0]} to {_RATES[-1]} Hz, and up to {_MAX_CHANNELS} channels"
                found = f"{frame.layout.nb_channels} channels at {frame.sample_rate} Hz"
                raise invalid("file", f"it has {found}. The limits are {limits}")
            timeline.add(frame.samples / frame.sample_rate)
            yield frame
    if damaged > good:
        raise _unreadable()


def _silence(seconds: float) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.zeros((1, round(seconds * SAMPLE_RATE)), np.float32), "flt", "mono")
    frame.sample_rate = SAMPLE_RATE
    return frame


def _mono(frame: av.AudioFrame) -> bytes:
    """FFmpeg's own mix needs to know where each speaker stands, and a microphone array does not say."""
    channels = np.nan_to_num(frame.to_ndarray()).clip(-1, 1).reshape(-1, frame.layout.nb_channels).T
    return bytes(np.ascontiguousarray(channels).mean(axis=0, dtype=np.float32).data)


@cache
def _audio_codecs() -> str:
    """Opening a file would otherwise decode some of its video, or its cover, whatever their size."""
    names = []
    for name in av.codecs_available:
        with suppress(ValueError):  # it only encodes
            if av.Codec(name, "r").type == "audio":
                names.append(name)
    return ",".join(names)


def _unreadable() -> InvalidRequest:
    message = "file: it is not audio, or is damaged. Send wav, mp3, ogg, flac, webm or m4a"
    return InvalidRequest(message, param="file", code="invalid_audio")
