"""Paths that GenAI can open on Windows.

For a vision model, a GGUF file and some chat templates, it turns the path into bytes of the system's code page, which
lacks most letters. So every path that is given to GenAI goes through `path_for_genai`, in the process that uses it.
"""

import ctypes
import locale
import sys
from pathlib import Path

from ovms_py.errors import SetupError


def path_for_genai(model: Path) -> Path:
    """Of a model's folder or GGUF file. It may change this process's locale. Raises SetupError."""
    if sys.platform == "win32" and not str(model).isascii():
        if model.is_dir():
            if not _is_in_code_page(model):
                locale.setlocale(locale.LC_CTYPE, ".UTF-8")  # the C runtime then converts paths to UTF-8 instead
            return model
        # The GGUF reader bypasses the C runtime. It tells the format by the suffix, which a short name would cut.
        if _is_in_code_page(short := short_path(model.parent) / model.name):
            return short
        raise SetupError(f"the engine cannot open {model}, for the letters in its path. Move it to a path in ASCII.")
    return model


def short_path(path: Path) -> Path:
    """Its alias in ASCII, if it needs one and Windows keeps one."""
    if sys.platform == "win32" and not str(path).isascii():
        short = ctypes.create_unicode_buffer(2**15)
        ctypes.windll.kernel32.GetShortPathNameW(str(path), short, len(short))
        return Path(short.value or path)
    return path


def _is_in_code_page(path: Path) -> bool:
    return str(path).encode("mbcs", "replace").decode("mbcs") == str(path)
