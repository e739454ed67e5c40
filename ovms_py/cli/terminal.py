"""Text for a terminal."""

import os
import shlex
import subprocess
from collections.abc import Sequence

# All that a terminal obeys, but the tab and the line feed.
_CONTROLS = (*range(0x09), *range(0x0B, 0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}


def printable(text: str) -> str:
    """With its control characters spelled out, so that it cannot move the cursor, set a title or fill the clipboard."""
    return text.translate(_ESCAPES)


def table(rows: Sequence[Sequence[str]]) -> str:
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def command_line(arguments: Sequence[str]) -> str:
    """Quoted for this system's shell."""
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def versions() -> dict[str, str]:
    """Those that a bug report needs."""
    from importlib.metadata import version  # slow to import, and every worker imports this module

    return {name: version(name) for name in ("ovms-py", "openvino", "openvino-genai", "openvino-tokenizers")}
