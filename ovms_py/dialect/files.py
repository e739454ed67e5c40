"""Text and JSON files of a model, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 or UTF-16 text: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in an optional file; empty if the file is absent."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: not usable JSON: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content
