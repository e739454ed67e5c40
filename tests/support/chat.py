"""Short ways to talk to a test server."""

import json
import socket
from contextlib import contextmanager

from scripts.support.launcher import MODEL

ENDLESS = {"ignore_eos": True, "skip_special_tokens": False}  # a playback model then repeats its end token


def chat_body(text, **fields):
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], "temperature": 0} | fields


def post_chat(server, text, **fields):
    return server.http.post("/v1/chat/completions", json=chat_body(text, **fields))


def reply_to(server, text, **fields):
    response = post_chat(server, text, **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@contextmanager
def stream_chat(server, text, **fields):
    """An iterator over the events of a stream."""
    with server.http.stream("POST", "/v1/chat/completions", json=chat_body(text, stream=True, **fields)) as response:
        assert response.status_code == 200, response.read()
        yield (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {"))


def streamed_text(events):
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])


@contextmanager
def unread_chat(server, text, **fields):
    """A request whose client reads nothing, and leaves when the block ends."""
    body = json.dumps(chat_body(text, **fields)).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # which keeps the far buffer small too
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(head.encode() + body)
        yield
