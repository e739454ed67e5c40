"""From samples to an audio file, whose beginning can be played while the rest is being made."""

import asyncio
import io
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

import numpy as np

from ovms_py.engine.protocol import Samples

OUTPUT_RATE = 24_000  # OpenAI's. Raw pcm has no header to name another


@dataclass(frozen=True)
class AudioFormat:
    media_type: str
    container: str  # these are FFmpeg's names and options
    codec: str
    bit_rate: int = 0
    options: Mapping[str, str] = field(default_factory=dict)


FORMATS = {
    "mp3": AudioFormat("audio/mpeg", "mp3", "libmp3lame", 64_000, {"id3v2_version": "0"}),
    # Ogg holds its last two pages back, which are a second each by default.
    "opus": AudioFormat("audio/ogg", "ogg", "libopus", 48_000, {"page_duration": "60000"}),
    "aac": AudioFormat("audio/aac", "adts", "aac", 64_000),
    "flac": AudioFormat("audio/flac", "flac", "flac", options={"metadata_header_padding": "0"}),
    "wav": AudioFormat("audio/wav", "wav", "pcm_s16le"),
    "pcm": AudioFormat("audio/pcm", "s16le", "pcm_s16le"),
}


class _Output(io.BytesIO):
    """FFmpeg goes back to write the length into the header if it can seek. Otherwise it marks it as unknown."""

    is_whole = False

    def seekable(self) -> bool:
        return self.is_whole

    def take(self) -> bytes:
        written = self.getvalue()
        self.seek(0)
        self.truncate()
        return written


class Encoder:
    """Blocks. Each step gives the next bytes of the file. With `is_whole`, `finish` gives them all."""

    def __init__(self, format: str, rate: int, *, is_whole: bool = False) -> None:
        import av  # optional, and slow to load

        chosen, self._output = FORMATS[format], _Output()
        self._output.is_whole, self._rate, self._position = is_whole, rate, 0
        # Bit-exact files name no encoder. That leaves wav the header of 44 bytes which many clients skip unread.
        options = {"fflags": "+bitexact", "flush_packets": "1", **chosen.options}
        self._container = av.open(self._output, "w", chosen.container, container_options=options)
        track = self._container.add_stream(chosen.codec, OUTPUT_RATE)
        assert isinstance(track, av.AudioStream)
        track.layout, track.bit_rate, self._track = "mono", chosen.bit_rate, track

    def add(self, samples: Samples) -> bytes:
        import av

        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
        frame.sample_rate, frame.time_base, frame.pts = self._rate, Fraction(1, self._rate), self._position
        self._position += len(samples)
        self._container.mux(self._track.encode(frame))
        return b"" if self._output.is_whole else self._output.take()

    def finish(self) -> bytes:
        self._container.mux(self._track.encode(None))
        self.close()
        return self._output.take()

    def close(self) -> None:
        self._container.close()


async def encode(
    pieces: AsyncIterator[Samples], format: str, rate: int, *, is_whole: bool = False
) -> AsyncGenerator[bytes, None]:
    """`Encoder`, off the event loop. It starts once the first piece is there, so a waiting request holds no thread."""
    # A thread of its own keeps the steps in order: a cancelled one goes on running, and `close` must come after it.
    thread, run = ThreadPoolExecutor(1, "audio-encoding"), asyncio.get_running_loop().run_in_executor
    encoder: Encoder | None = None
    try:
        async for samples in pieces:
            if encoder is None:
                encoder = await run(thread, partial(Encoder, format, rate, is_whole=is_whole))
            if written := await run(thread, encoder.add, samples):
                yield written
        if encoder and (written := await run(thread, encoder.finish)):
            yield written
    finally:
        if encoder:
            thread.submit(encoder.close)
        thread.shutdown(wait=False)
