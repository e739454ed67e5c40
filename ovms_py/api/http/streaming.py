"""Server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, suppress

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ovms_py.api.http.routing import while_connected
from ovms_py.api.http.wire import Json, encode

KEEP_ALIVE_SECONDS = 3.0
STALL_SECONDS = 60.0
DONE = b"data: [DONE]\n\n"


def frame(data: Json) -> bytes:
    """Data that has a `type` is sent as an event of that name, without which Anthropic's clients drop it."""
    name = b"event: %b\n" % data["type"].encode() if "type" in data else b""
    return b"%bdata: %b\n\n" % (name, encode(data))


class EventStream(Response):
    """Nothing is sent until `source` has been entered, so what it raises there is an ordinary HTTP error."""

    def __init__(self, source: AbstractAsyncContextManager[AsyncIterator[bytes]]) -> None:
        super().__init__(
            media_type="text/event-stream", headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        )
        del self.headers["content-length"]
        self._source = source
        self._last_sent = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect, TimeoutError):
            await while_connected(receive, self._stream(send))
            await send({"type": "http.response.body", "body": b""})

    async def _stream(self, send: Send) -> None:
        async with self._source as frames:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            self._last_sent = time.monotonic()
            keeping_alive = asyncio.create_task(self._keep_alive(send))
            try:
                async for data in frames:
                    # A client that has stopped reading would hold its reply, and its model, in memory for ever.
                    async with asyncio.timeout(STALL_SECONDS):
                        await self._send(send, data)
            finally:
                keeping_alive.cancel()

    async def _keep_alive(self, send: Send) -> None:
        """A queue, a long prefill or a call that is held until it closes must not look like a dead link."""
        while True:
            if (wait := self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self._send(send, b": keep-alive\n\n")

    async def _send(self, send: Send, data: bytes) -> None:
        self._last_sent = time.monotonic()
        await send({"type": "http.response.body", "body": data, "more_body": True})
