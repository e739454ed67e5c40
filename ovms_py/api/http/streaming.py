"""A streamed reply: server-sent events, unless its protocol has another framing."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ovms_py.api.http.failures import stream_error
from ovms_py.api.http.routing import while_connected
from ovms_py.api.http.wire import Json, encode
from ovms_py.errors import RequestError

KEEP_ALIVE_SECONDS = 3.0
STALL_SECONDS = 60.0


@dataclass(frozen=True)
class Framing:
    media_type: str
    frame: Callable[[Json], bytes]
    filler: bytes = b""  # what a client skips
    end: bytes = b""

    @property
    def responses(self) -> dict[int | str, Json]:
        """For the OpenAPI description of a route that can stream."""
        return {200: {"description": "The reply, whole or streamed.", "content": {self.media_type: {"schema": {}}}}}


def _server_sent(event: Json) -> bytes:
    """An event that has a `type` is sent under that name, since some clients drop unnamed events."""
    name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
    return b"%bdata: %b\n\n" % (name, encode(event))


SSE = Framing("text/event-stream", _server_sent, b": keep-alive\n\n")


class EventStream(Response):
    """The status waits for `write` to call `send`, so what it raises before that is an ordinary HTTP error.

    After that, only the events of `on_error` can tell. Without it, the reply is cut off, so that it cannot look whole.
    """

    def __init__(
        self,
        write: Callable[["EventStream"], Coroutine[Any, Any, None]],
        framing: Framing,
        heartbeat: Callable[[], Iterable[Json]] = tuple,
        *,
        on_error: Callable[[RequestError], Iterable[Json]] | None,
    ) -> None:
        super().__init__(
            media_type=framing.media_type, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        )
        del self.headers["content-length"]
        self._write, self._framing, self._heartbeat, self._on_error = write, framing, heartbeat, on_error
        self._keeping_alive: asyncio.Task[None] | None = None

    @property
    def has_begun(self) -> bool:
        return self._keeping_alive is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._to_client = send
        with suppress(ClientDisconnect):
            try:
                await while_connected(receive, self._write_or_fail())
            finally:
                if self._keeping_alive:
                    self._keeping_alive.cancel()
            await self._send_bytes(self._framing.end, more_body=False)

    async def send(self, events: Iterable[Json]) -> None:
        if not self.has_begun:
            await self._to_client({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            self._last_sent, self._keeping_alive = time.monotonic(), asyncio.create_task(self._keep_alive())
        for event in events:
            await self._send_bytes(self._framing.frame(event))

    async def _write_or_fail(self) -> None:
        try:
            await self._write(self)
        except Exception as error:
            if isinstance(error, ClientDisconnect) or not self.has_begun:
                raise
            failure = stream_error(error)
            if self._on_error is None:
                raise ClientDisconnect from None
            await self.send(self._on_error(failure))

    async def _keep_alive(self) -> None:
        """A queue, a long prefill or a call that is held until it closes must not look like a dead link."""
        with suppress(ClientDisconnect):
            while True:
                await asyncio.sleep(self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() >= self._last_sent + KEEP_ALIVE_SECONDS:
                    await self._send_bytes(self._framing.filler)
                    await self.send(self._heartbeat())

    async def _send_bytes(self, data: bytes, *, more_body: bool = True) -> None:
        self._last_sent = time.monotonic()
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self._to_client({"type": "http.response.body", "body": data, "more_body": more_body})
        except TimeoutError:  # a client that has stopped reading would hold its reply, and its model, for ever
            raise ClientDisconnect from None
