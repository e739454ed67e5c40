"""The `speech` extra, which is too large to install for every user."""

import importlib.util
import shutil
import sys

from ovms_py.errors import SetupError

MODULES = ("anyascii", "av", "espeakng_loader", "unicode_rbnf", "websockets")


def require_extra(name: str) -> None:
    """Raises SetupError unless the speech model `name` has the packages that it needs."""
    if all(map(importlib.util.find_spec, MODULES)):
        return
    # The `pip` on the path often belongs to another environment, and uv makes them without one.
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    has_only_uv = not importlib.util.find_spec("pip") and shutil.which("uv")
    install = f"uv pip install --python {python}" if has_only_uv else f"{python} -m pip install"
    message = f'{name} is a speech model, which needs the speech extra. Run `{install} "ovms-py[speech]"`.'
    if sys.platform == "win32" and install.startswith('"'):
        message += " In PowerShell, put & before it."
    raise SetupError(message)
