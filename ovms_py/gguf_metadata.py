"""The key-value header of a GGUF file. The `gguf` package takes many seconds over a large vocabulary."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

from ovms_py.errors import SetupError

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


def read_metadata(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return _Header(file, path.stat().st_size).read()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not a usable GGUF file: {error}") from error


class _Header:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._left = file, size

    def read(self) -> dict[str, Any]:
        if self._bytes(4) != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"its version is {version}, not 2 or 3")
        _tensors, entries = self._number("Q"), self._number("Q")
        return {self._value(_STRING): self._value(self._number("I")) for _ in range(entries)}

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._bytes(self._number("Q")).decode(errors="replace")
        if kind == _ARRAY:
            kind, length = self._number("I"), self._number("Q")
            return [self._value(kind) for _ in range(length)]
        if kind not in _NUMBERS:
            raise ValueError(f"it holds a value of the unknown type {kind}")
        return self._number(_NUMBERS[kind])

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(code)))[0]

    def _bytes(self, length: int) -> bytes:
        self._left -= length
        if self._left < 0:
            raise ValueError("it is cut short")
        return self._file.read(length)
