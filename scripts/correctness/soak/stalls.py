"""Clients that stop in each phase of a request, and wait for the server to let go of them."""

import asyncio
import json
import socket
from collections import Counter
from contextlib import ExitStack

import psutil

from scripts.support.launcher import MODEL, Server

SECONDS = 65  # the server has a minute
_EACH = 5


def _post(route: str, body: bytes, length: int) -> bytes:
    head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {length}"
    return head.encode() + b"\r\n\r\n" + body


# Its reply is megabytes long, more than the sockets' buffers take.
_PADDED = json.dumps({"model": MODEL, "text": "a", "pad_to_max_length": True, "max_length": 500_000}).encode()
_SENT = (
    b"",
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.",
    _post("/v1/chat/completions", b" " * 2**20, 2**21),
    _post("/v1/tokenize", _PADDED, len(_PADDED)),
)


async def stall(server: Server, outcomes: Counter[str]) -> None:
    """One round. A connection that the server still holds at its end counts as hung."""
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        ports = set()
        for sent in _SENT * _EACH:
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.setblocking(False)
            await loop.sock_connect(client, ("127.0.0.1", server.port))
            await loop.sock_sendall(client, sent)
            ports.add(client.getsockname()[1])
        await asyncio.sleep(SECONDS)
        connections = psutil.Process(server.process.pid).net_connections()
        held = ports.intersection(each.raddr.port for each in connections if each.raddr)
    outcomes.update({"stalled clients ended": len(ports - held), "hung": len(held)})
