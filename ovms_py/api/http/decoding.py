"""JSON as it reaches the server, read within limits."""

import json
import json.decoder
import json.scanner
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from io_processing.vocabulary import well_formed
from ovms_py.api import limits
from ovms_py.errors import InvalidRequest

_Scan = Callable[[str, int], tuple[Any, int]]
# A long string is read in slices, as the GIL can change hands only between them. None ends inside an escape or a pair.
_HIGH_HALF = r"\\u[dD][89abAB][0-9a-fA-F]{2}(?=\\u[dD][c-fC-F])"
_STRING_SLICE = re.compile(r'(?:[^"\\]{1,256}|\\["\\/bfnrt]|(?:' + _HIGH_HALF + r")?\\u[0-9a-fA-F]{4}){1,512}")


def decode(body: bytes) -> Any:
    """UTF-8, -16 or -32, with or without a byte order mark. Raises InvalidRequest."""
    try:
        return _Decoder().decode(body.decode(json.detect_encoding(body)))
    except UnicodeDecodeError as error:
        _refuse(f"is not valid {error.encoding.upper()} at byte {error.start}. Send it as UTF-8")
    except json.JSONDecodeError as error:
        _refuse(f"is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})")


class _Decoder(json.JSONDecoder):
    """The standard library's scanner in Python, not the one in C.

    That one holds the GIL to the end, which would stall every other client, and cannot stop at a limit.
    """

    def __init__(self) -> None:
        super().__init__(
            strict=False,  # a raw newline in a string has one reading
            object_pairs_hook=lambda pairs: {well_formed(key): value for key, value in pairs},
            parse_int=lambda text: int(_short(text)),
            parse_float=_finite,
            parse_constant=_finite,
        )
        self._depth = self._values = 0
        self.parse_object, self.parse_array, self.parse_string = self._object, self._array, _string
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _object(self, place: tuple[str, int], strict: bool, scan: _Scan, *hooks: Any) -> Any:
        return json.decoder.JSONObject(place, strict, partial(self._member, scan), *hooks)  # type: ignore[attr-defined]

    def _array(self, place: tuple[str, int], scan: _Scan, *hooks: Any) -> Any:
        return json.decoder.JSONArray(place, partial(self._member, scan), *hooks)  # type: ignore[attr-defined]

    def _member(self, scan: _Scan, text: str, start: int) -> tuple[Any, int]:
        self._values += 1
        self._depth += 1
        if self._values > limits.JSON_VALUES:
            _refuse(f"holds more than {limits.JSON_VALUES} values")
        if self._depth > limits.JSON_DEPTH:
            _refuse(f"is nested more than {limits.JSON_DEPTH} levels deep")
        scanned = scan(text, start)
        self._depth -= 1
        return scanned


def _string(text: str, start: int, strict: bool) -> tuple[str, int]:
    pieces, at = [], start
    while not text.startswith('"', at):
        if not (piece := _STRING_SLICE.match(text, at)):
            problem = ("Invalid escape", at) if text.startswith("\\", at) else ("Unterminated string", start - 1)
            raise json.JSONDecodeError(problem[0], text, problem[1])
        value, _ = json.decoder.scanstring(piece[0] + '"', 0, strict)  # type: ignore[attr-defined]
        pieces.append(well_formed(value))
        at = piece.end()
    return "".join(pieces), at + 1


def _short(number: str) -> str:
    if len(number) > limits.NUMBER_LENGTH:
        _refuse(f"holds a number of more than {limits.NUMBER_LENGTH} digits")
    return number


def _finite(number: str) -> float:
    if not math.isfinite(value := float(_short(number))):
        _refuse(f"holds {number}, which is not a finite number")
    return value


def _refuse(problem: str) -> NoReturn:
    raise InvalidRequest(f"The request body {problem}.", code="invalid_json")
