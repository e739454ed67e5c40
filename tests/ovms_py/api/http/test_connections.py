"""uvicorn with our bounds on connections, on loopback, with a small cap and short deadlines."""

import asyncio
import socket
import sys
from contextlib import asynccontextmanager, suppress

import pytest
import uvicorn

from ovms_py.api.http import connections

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the bounds rely on its sockets")


def request(path):
    return f"GET {path} HTTP/1.1\r\nHost: here\r\n\r\n".encode()


class Site:
    def __init__(self):
        self.held, self.release = asyncio.Queue(), asyncio.Event()

    async def __call__(self, scope, receive, send):
        if scope["path"] == "/hold":
            self.held.put_nowait(None)
            await self.release.wait()
        body = bytes(2**24) if scope["path"] == "/large" else b"done"
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": body})

    async def connect(self, sent=b""):
        reader, writer = await asyncio.open_connection(*self.address)
        writer.write(sent)
        self.writers.append(writer)
        return reader

    async def hold(self):
        reader = await self.connect(request("/hold"))
        await self.held.get()
        return reader


@asynccontextmanager
async def serving(cap=100):
    site, listener = Site(), connections.Listener(socket.create_server(("127.0.0.1", 0)), cap)
    config = uvicorn.Config(
        site, http=connections.Connection, interface="asgi3", lifespan="off", log_config=None, timeout_keep_alive=999
    )
    server = uvicorn.Server(config)
    site.address, site.writers, site.open = listener.getsockname(), [], server.server_state.connections
    running = asyncio.create_task(server.serve([listener]))
    try:
        async with asyncio.timeout(60):
            yield site
    finally:
        for writer in site.writers:
            writer.transport.abort()
        site.release.set()
        server.should_exit = True
        await running


async def is_answered(reader):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        return bool(await reader.readuntil(b"done"))
    return False


def test_past_the_cap_silent_connections_give_way_and_running_requests_do_not(caplog):
    async def scenario():
        async with serving(cap=3) as site:
            held = [await site.hold()]
            silent = [await site.connect() for _ in range(20)]
            held += [await site.hold(), await site.hold()]
            assert not any([await is_answered(reader) for reader in silent])
            assert not await is_answered(await site.connect(request("/")))
            site.release.set()
            assert all([await is_answered(reader) for reader in held])
            assert await is_answered(await site.connect(request("/")))

    asyncio.run(scenario())
    assert caplog.text.count("At the limit of 3 connections") == 1


def test_a_stalled_head_is_ended_but_not_a_slow_reply_or_a_pause_between_requests(monkeypatch):
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.5)

    async def scenario():
        async with serving() as site:
            slow, kept = await site.hold(), await site.connect(request("/"))
            assert await is_answered(kept)
            for reader in [await site.connect(sent) for sent in (b"", request("/")[:20])]:
                assert not await is_answered(reader)
            site.release.set()
            site.writers[1].write(request("/"))
            assert await is_answered(slow) and await is_answered(kept)
            site.writers[1].write(request("/")[:20])
            assert not await is_answered(kept)

    asyncio.run(scenario())


def test_a_reply_that_is_never_read_is_dropped(monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.3)

    async def scenario():
        async with serving() as site:
            reader = await site.connect(request("/large"))
            assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
            while site.open:
                await asyncio.sleep(0.05)

    asyncio.run(scenario())
