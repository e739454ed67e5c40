"""The audio of a request, which is only ever in memory. All requests share a fixed amount of that."""

import io

import numpy as np

from ovms_py.api import limits
from ovms_py.engine.protocol import Samples
from ovms_py.errors import Overloaded
from ovms_py.speech.audio.decoding import MAX_SAMPLES, Decoder

_sizes: dict["Upload", int] = {}


class Upload:
    """First a file, and then its samples. It counts against the shared room until it is closed."""

    def __init__(self, max_file_bytes: int) -> None:
        self.max_file_bytes = max_file_bytes
        self._file = io.BytesIO()

    def write(self, data: bytes) -> None:
        self._hold(self._file.tell() + len(data))
        self._file.write(data)

    async def samples(self, decoder: Decoder) -> Samples:
        file_size = self._file.tell()
        samples = await decoder.decode(self._file, lambda size: self._hold(file_size + size))
        self._file.close()
        _sizes[self] = samples.nbytes
        return samples

    def close(self) -> None:
        self._file.close()
        _sizes.pop(self, None)

    def _hold(self, size: int) -> None:
        """The room is what the largest request needs. Short ones have more, so that long ones never shut them out."""
        _sizes[self] = size
        room = self.max_file_bytes + MAX_SAMPLES * np.dtype(np.float32).itemsize
        if size <= limits.ORDINARY_AUDIO_BYTES:
            room += limits.UPLOAD_BYTES
        if sum(_sizes.values()) > room:
            del _sizes[self]  # at once, or the others would be refused too
            raise Overloaded("Too much audio is being transcribed. Try again shortly.", code="queue_full")
