"""Paths as people write them, and the file operations that config, pull and export share."""

import itertools
import os
import re
import shutil
import unicodedata
import uuid
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ovms_py.errors import SetupError
from ovms_py.model_files.filesystem import move, rename

# The start of a quoted \\server\share in which the backslashes were not escaped.
_PASTED_UNC = re.compile(r"""(path"?\s*:\s*["'])(\\\\)(?=[^\\"']+\\(?![\\"'/]|u[0-9a-fA-F]{4}))""")


def write_atomically(path: Path, text: str) -> None:
    """Writes plain UTF-8, which is all that OVMS reads. A reader sees the old file or the new one."""
    target = path.resolve()  # a symbolic link stays one
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("x", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
            rename(temporary, target)
        else:
            move(temporary, target)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            temporary.chmod(0o600)  # Windows does not delete a read-only file
            temporary.unlink()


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


def escape_network_paths(text: str) -> str:
    r"""Escapes the start of each pasted \\server\share, which would otherwise be read as one backslash."""
    return _PASTED_UNC.sub(r"\1\2\2", text)


def is_plain_text(text: str) -> bool:
    """Whether text could be a name: it is not blank, and has no control character or lone surrogate."""
    return bool(text.strip()) and not any(unicodedata.category(char) in ("Cc", "Cs") for char in text)


def stays_inside(relative: str) -> bool:
    """Whether a name, joined to a folder, stays in it on every operating system."""
    path = PureWindowsPath(relative)
    return not path.anchor and ".." not in path.parts
