"""From an audio or video file in memory to the samples that a model hears.

PyAV is imported in the decoding thread: it is optional, and slow to load.
"""

import asyncio
import io
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ovms_py.engine.protocol import SAMPLE_RATE
from ovms_py.errors import InvalidRequest, invalid

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream, Packet

MAX_HOURS = 4
MAX_SAMPLES = MAX_HOURS * 3600 * SAMPLE_RATE
_RATES = range(1000, 768_001)  # far outside these, the resampler alone takes gigabytes
_MAX_CHANNELS = 64  # the resampler's limit
# FFmpeg's names. None is a playlist, or anything else that leads to another file.
_CONTAINERS = "wav,w64,aiff,au,caf,mp3,aac,ogg,flac,amr,matroska,mov,asf,avi,mpeg,mpegts"
_STEP_SECONDS = 0.05
_DECODERS = ThreadPoolExecutor(2, "audio-decoding")


async def decode(file: io.BytesIO, on_growth: Callable[[int], None] = lambda size: None) -> NDArray[np.float32]:
    """Mono, at SAMPLE_RATE. This empties `file`, and tells `on_growth` how many bytes of samples there are so far.

    It works in short steps, so that a command does not wait for an hour of audio, and so that cancelling stops it.
    """
    pieces, samples = _pieces(file), bytearray()
    try:
        while await asyncio.get_running_loop().run_in_executor(_DECODERS, _step, pieces, samples):
            on_growth(len(samples))
    finally:
        file.truncate(0)  # a step that is still running now finds the end of the file
    on_growth(len(samples))
    return np.frombuffer(samples, np.float32)


def _step(pieces: Iterator[bytes], samples: bytearray) -> bool:
    """Whether there is more to do."""
    deadline = time.monotonic() + _STEP_SECONDS
    for piece in pieces:
        samples += piece
        if time.monotonic() > deadline:
            return True
    return False


def _pieces(file: io.BytesIO) -> Iterator[bytes]:
    """The samples. Empty pieces come between them, as chances to pause."""
    import av

    try:
        # A tiny file can hold days of silence, and its header need not say so. Adding up its packets is quick.
        seconds = 0.0
        for packet in _packets(file):
            _check_duration(seconds := seconds + (packet.duration or 0) * float(packet.time_base or 0))
            yield b""
        # Files that were joined can change their rate or their channels midway.
        for _, frames in groupby(_frames(file), lambda it: (it.sample_rate, it.layout.name, it.format.name)):
            resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
            for frame in frames:
                yield b"".join(map(_mono, resampler.resample(frame)))
            yield b"".join(map(_mono, resampler.resample(None)))
    except (av.FFmpegError, ValueError):  # the latter, if a damaged header points before the start of the file
        raise _unreadable() from None


def _packets(file: io.BytesIO) -> Iterator["Packet[AudioStream]"]:
    import av

    file.seek(0)
    allowed = {"format_whitelist": _CONTAINERS, "codec_whitelist": _audio_codecs(), "protocol_whitelist": "none"}
    with av.open(file, "r", container_options=allowed, metadata_errors="replace") as container:
        if not container.streams.audio:
            raise invalid("file", "it has no sound track. Send audio, or a video with sound")
        track = max(container.streams.audio, key=lambda it: av.stream.Disposition.default in it.disposition)
        if track.codec_context is None:
            raise _unreadable()
        with suppress(av.FFmpegError):  # a file that is cut short ends here
            yield from container.demux(track)


def _frames(file: io.BytesIO) -> Iterator["AudioFrame"]:
    """Damaged packets are skipped, as a player would, unless they are most of the file."""
    import av

    seconds, good, damaged = 0.0, 0, 0
    for packet in _packets(file):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames, damaged = [], damaged + 1
        good += bool(frames)
        for frame in frames:
            if frame.sample_rate not in _RATES or frame.layout.nb_channels > _MAX_CHANNELS:
                limits = f"{_RATES[0]} to {_RATES[-1]} Hz, and up to {_MAX_CHANNELS} channels"
                found = f"{frame.layout.nb_channels} channels at {frame.sample_rate} Hz"
                raise invalid("file", f"it has {found}. The limits are {limits}")
            _check_duration(seconds := seconds + frame.samples / frame.sample_rate)
            yield frame
    if damaged > good:
        raise _unreadable()


def _mono(frame: "AudioFrame") -> bytes:
    """FFmpeg's own mix needs to know where each speaker stands, and a microphone array does not say."""
    channels = np.nan_to_num(frame.to_ndarray()).clip(-1, 1).reshape(-1, frame.layout.nb_channels).T
    return bytes(np.ascontiguousarray(channels).mean(axis=0, dtype=np.float32).data)


@cache
def _audio_codecs() -> str:
    """Opening a file would otherwise decode some of its video, or its cover, whatever their size."""
    import av

    names = []
    for name in av.codecs_available:
        with suppress(ValueError):  # it only encodes
            if av.Codec(name, "r").type == "audio":
                names.append(name)
    return ",".join(names)


def _check_duration(seconds: float) -> None:
    if seconds > MAX_SAMPLES / SAMPLE_RATE:
        message = f"file: the audio is longer than the limit of {MAX_HOURS} hours. Send it in parts"
        raise InvalidRequest(message, param="file", code="audio_too_long")


def _unreadable() -> InvalidRequest:
    message = "file: it is not audio, or is damaged. Send wav, mp3, ogg, flac, webm or m4a"
    return InvalidRequest(message, param="file", code="invalid_audio")
