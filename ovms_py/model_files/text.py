"""Text and JSON files, however an editor saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError


def read_text(path: Path) -> str:
    """Reads UTF-8 or UTF-16, with or without a byte-order mark, and with any line ending."""
    try:
        data = path.read_bytes()
        text = data.decode(encoding_of(data))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: this is not valid {error.encoding.upper()}. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(data: bytes) -> str:
    """Windows PowerShell writes UTF-16. Without a mark, the zero byte of its first character gives it away."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(0, 0, 2), "utf-8-sig")


def read_json(path: Path) -> dict[str, Any]:
    """The object in an optional file; empty if the file is absent."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: this JSON cannot be used: {error}.") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content
