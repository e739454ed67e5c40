"""JSON as it leaves the server."""

import json
import secrets
from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse

Json = dict[str, Any]

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
# JSON leaves these bare, yet some clients split a stream into lines at them.
_LINE_BREAKS = ("\x85", "\u2028", "\u2029")


def encode(value: object) -> bytes:
    """One line of UTF-8, whatever the strings hold."""
    return _escaped(_ENCODER.encode(value))


def one_line(text: str) -> bytes:
    """Likewise for what is JSON already, in which a line can break only between tokens."""
    return _escaped(text.replace("\n", " ").replace("\r", " "))


def _escaped(text: str) -> bytes:
    if not text.isascii():
        for mark in _LINE_BREAKS:
            text = text.replace(mark, f"\\u{ord(mark):04x}")
    return text.encode(errors="backslashreplace")


def encode_with(fields: Mapping[str, Any], name: str, value: bytes) -> bytes:
    """The object, with one more field that is JSON already."""
    return b'%b,"%b":%b}' % (encode(fields)[:-1], name.encode(), value)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return content if isinstance(content, bytes) else encode(content)
