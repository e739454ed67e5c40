"""JSON as it reaches the server, read within limits."""

import json
import math
import re
from typing import Any, NoReturn

from io_processing.vocabulary import well_formed
from ovms_py.api import limits
from ovms_py.errors import InvalidRequest

_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_TOO_DEEP = f"is nested more than {limits.JSON_DEPTH} levels deep"


def decode(body: bytes | bytearray) -> Any:
    """UTF-8, -16 or -32, with or without a byte order mark. Raises InvalidRequest."""
    try:
        text = body.decode(json.detect_encoding(body))
        # Counted first: the parser cannot stop at a limit, and stalls every other client until it is done.
        if _is_crowded(text) and _is_crowded(_STRING.sub("", text, count=2 * limits.JSON_VALUES + 4)):
            _refuse(f"holds more than {limits.JSON_VALUES} values")
        # Not strict, as a raw newline in a string has one reading.
        return _mended(json.loads(text, strict=False, parse_int=_integer, parse_float=_finite, parse_constant=_finite))
    except UnicodeDecodeError as error:
        _refuse(f"is not valid {error.encoding.upper()} at byte {error.start}. Send it as UTF-8")
    except json.JSONDecodeError as error:
        _refuse(f"is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})")
    except RecursionError:
        _refuse(_TOO_DEEP)


def _is_crowded(text: str) -> bool:
    return max(text.count(","), text.count("[") + text.count("{") - 1) > limits.JSON_VALUES


def _mended(value: Any, depth: int = 0) -> Any:
    if depth > limits.JSON_DEPTH:
        _refuse(_TOO_DEEP)
    if isinstance(value, dict):
        return {well_formed(key): _mended(member, depth + 1) for key, member in value.items()}
    if isinstance(value, list):
        return [_mended(member, depth + 1) for member in value]
    return well_formed(value) if isinstance(value, str) else value


def _integer(number: str) -> int:
    if len(number) > limits.NUMBER_LENGTH:
        _refuse(f"holds a number of more than {limits.NUMBER_LENGTH} digits")
    return int(number)


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        _refuse(f"holds {number[:40]}, which is not a finite number")
    return value


def _refuse(problem: str) -> NoReturn:
    raise InvalidRequest(f"The request body {problem}.", code="invalid_json")
