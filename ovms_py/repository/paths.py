"""Paths as people write them, and writes that are whole or absent."""

import itertools
import os
import re
import shutil
import unicodedata
import uuid
from pathlib import Path, PureWindowsPath

from ovms_py.errors import SetupError

# Two backslashes, a server's name, and a backslash that is no escape.
_PASTED_UNC = re.compile(r"""(_path"?\s*:\s*["'])(\\\\)(?=[^\\"']+\\(?![\\"'/]|u[0-9a-fA-F]{4}))""")


def write_atomically(path: Path, text: str) -> None:
    """Writes plain UTF-8, which is all that OVMS reads. A reader sees the old file or the new one."""
    target = path.resolve()  # a symbolic link stays one
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None


def backup_path(path: Path, *other_folders: Path) -> Path:
    """FILE.previous, FILE.previous.2 and so on: the first name that is free beside `path`, and in the other folders."""
    names = (f"{path.name}.previous" + (f".{number}" if number > 1 else "") for number in itertools.count(1))
    folders = (path.parent, *other_folders)
    return path.with_name(next(name for name in names if not any(os.path.lexists(at / name) for at in folders)))


def locate(written: str, base: Path) -> Path:
    """Finds a path that a file gives with either kind of slash, absolute or relative to `base`."""
    if "://" in written:
        raise SetupError(f"{written} is in remote storage, which is not supported. Copy the model to a local folder.")
    if written and not is_plain_text(written):
        raise SetupError(f"{written!r} is not a path.")
    return Path(os.path.normpath(base / written.replace("\\", "/")))


def keep_network_paths(text: str) -> str:
    r"""Escapes the start of each pasted \\server\share, which would otherwise be read as one backslash."""
    return _PASTED_UNC.sub(r"\1\2\2", text)


def is_plain_text(text: str) -> bool:
    """Whether text could be a name: it is not blank, and has no control character or lone surrogate."""
    return bool(text.strip()) and not any(unicodedata.category(char) in ("Cc", "Cs") for char in text)


def stays_inside(relative: str) -> bool:
    """Whether a name, joined to a folder, stays in it on every operating system."""
    path = PureWindowsPath(relative)
    return not path.anchor and ".." not in path.parts
