"""The bytes of a request as they arrive. Only images may take a body past the limit for text."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NoReturn

from fastapi import Request

from ovms_py.api import limits
from ovms_py.api.http.failures import Refused
from ovms_py.errors import Overloaded

# Large bodies take turns, so that they neither hold up the others nor crowd the event loop out of the GIL.
LARGE_READER = ThreadPoolExecutor(1, "large-body")

_LONGEST_FIELD = 256  # that limits.IMAGE_FIELD can match

_excess: dict[object, int] = {}  # of each body that is larger than an ordinary one


@asynccontextmanager
async def upload(request: Request) -> AsyncIterator[bytearray]:
    """The whole body. It counts against the server's room for uploads until the block ends."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refused(415, "The request body must not be compressed.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES + limits.IMAGE_BYTES:
        _too_large()
    body, images, chunks = bytearray(), _ImageTally(), request.stream()
    try:
        while (chunk := await _next(chunks)) is not None:
            body += chunk
            if len(body) > limits.BODY_BYTES + images.size:
                await asyncio.get_running_loop().run_in_executor(LARGE_READER, images.catch_up, body)
            if len(body) > limits.BODY_BYTES + min(images.size, limits.IMAGE_BYTES):
                _too_large()
            if len(body) > limits.ORDINARY_BODY_BYTES:
                _excess[images] = len(body) - limits.ORDINARY_BODY_BYTES
                if sum(_excess.values()) > limits.UPLOAD_BYTES:
                    raise Overloaded("Too many large requests are arriving. Try again shortly.", code="queue_full")
        yield body
    finally:
        _excess.pop(images, None)


class _ImageTally:
    """How many bytes of a growing body lie in image fields, told without parsing it."""

    def __init__(self) -> None:
        self.size = self._at = 0
        self._closer = b""  # of the field that is open

    def catch_up(self, body: bytearray) -> None:
        while True:
            if self._closer:
                found = body.find(self._closer, self._at)
                end = len(body) if found < 0 else found
                self.size, self._at = self.size + end - self._at, end
                if found < 0:
                    return
                self._closer = b""
            if not (field := limits.IMAGE_FIELD.search(body, self._at)):
                self._at = max(self._at, len(body) - _LONGEST_FIELD)
                return
            self._at, self._closer = field.end(), b"]" if field[0].endswith(b"[") else b'"'


async def _next(chunks: AsyncIterator[bytes]) -> bytes | None:
    try:
        async with asyncio.timeout(limits.UPLOAD_STALL_SECONDS):
            return await anext(chunks, None)
    except TimeoutError:
        message = f"No more of the request body came for {limits.UPLOAD_STALL_SECONDS} seconds."
        raise Refused(408, message, code="body_stalled") from None


def _too_large() -> NoReturn:
    message = f"The request body is over the limit of {limits.BODY_BYTES} bytes, plus {limits.IMAGE_BYTES} for images."
    raise Refused(413, message, code="body_too_large")
