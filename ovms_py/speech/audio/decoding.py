"""From a file in memory to the samples that a model hears, in a process that may be killed.

FFmpeg believes a file's tables: an m4a of 2 kB can make it take gigabytes, in one call that nothing interrupts.
"""

import asyncio
import io
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ovms_py.engine.process import ChildExited, ChildProcess, resident_bytes
from ovms_py.engine.protocol import SAMPLE_RATE, Samples
from ovms_py.errors import InvalidRequest, RequestError

MAX_HOURS = 4
MAX_SAMPLES = MAX_HOURS * 3600 * SAMPLE_RATE
_SHORT_FILE_BYTES = 2**20
_BLOCK_BYTES = 2**20  # of the file, which the process asks for as it goes, so that there is no second copy
_MOST_MEMORY = 512 * 2**20  # the tables of the longest video take less than half of this
_POLL_SECONDS = 0.05


class Decoder:
    """Short files take turns in a process that stays. Long ones take turns in others, so that no command waits."""

    def __init__(self) -> None:
        self._kept: ChildProcess | None = None
        self._short_turn, self._long_turn = asyncio.Lock(), asyncio.Lock()

    def start(self) -> ChildProcess:
        """Ahead of the first file, this saves it the wait."""
        self._kept = self._kept or _new_process()
        return self._kept

    async def decode(self, file: io.BytesIO, on_growth: Callable[[int], None]) -> Samples:
        """As `decode` below."""
        if file.seek(0, io.SEEK_END) > _SHORT_FILE_BYTES:
            async with self._long_turn:
                return await decode(file, on_growth)
        async with self._short_turn:
            if self._kept and not resident_bytes(self._kept.pid):  # it died while it was idle
                await self.aclose()
            try:
                outcome = await _ask(self.start(), file, on_growth)
            except BaseException:  # it is in mid-file, or dead
                await self.aclose()
                raise
        return _unless_refused(outcome)

    async def aclose(self) -> None:
        child, self._kept = self._kept, None
        if child:
            await child.kill()


async def decode(file: io.BytesIO, on_growth: Callable[[int], None] = lambda size: None) -> Samples:
    """Mono, at SAMPLE_RATE. `on_growth` is told how many bytes of samples there are so far. Cancelling stops it."""
    child = _new_process()
    try:
        return _unless_refused(await _ask(child, file, on_growth))
    finally:
        await child.kill()


def _new_process() -> ChildProcess:
    return ChildProcess(_serve, title="audio decoder")


def _unless_refused(outcome: Samples | InvalidRequest) -> Samples:
    if isinstance(outcome, InvalidRequest):
        raise outcome
    return outcome


async def _ask(child: ChildProcess, file: io.BytesIO, on_growth: Callable[[int], None]) -> Samples | InvalidRequest:
    """If this returns, the process is ready for another file."""
    samples = bytearray()
    child.send(file.seek(0, io.SEEK_END))
    try:
        while True:
            match await _receive(child):
                case int(start), int(length):
                    file.seek(start)
                    child.send(file.read(length))
                case bytes(piece):
                    on_growth(len(samples) + len(piece))
                    samples += piece
                case InvalidRequest() as refusal:
                    return refusal
                case None:
                    return np.frombuffer(samples, np.float32)
    except ChildExited as ending:
        raise RequestError(f"The audio decoder {ending}. The file may be damaged.", code="decoder_failed") from None


async def _receive(child: ChildProcess) -> Any:
    """A process that is in such a call sends nothing, so its memory is looked at whenever it is silent."""
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                return await child.receive()
        if resident_bytes(child.pid) > _MOST_MEMORY:
            message = "file: it is damaged, as its tables describe far more than it holds. Save it again"
            raise InvalidRequest(message, param="file", code="invalid_audio")


# In the process


def _serve(connection: Connection) -> None:
    from ovms_py.speech.audio.audio_file import read_samples

    while True:
        file = io.BufferedReader(_ParentsFile(connection, size=connection.recv()), _BLOCK_BYTES)
        try:
            for piece in read_samples(file, MAX_HOURS):
                connection.send(piece)
            connection.send(None)
        except InvalidRequest as refusal:
            connection.send(refusal)


class _ParentsFile(io.RawIOBase):
    def __init__(self, connection: Connection, size: int) -> None:
        self._connection, self._size, self._position = connection, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        self._connection.send((self._position, len(buffer)))
        block = self._connection.recv()
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)
