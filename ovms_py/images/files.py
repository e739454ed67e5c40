"""Images on the server's disk, under --allowed_local_media_path."""

import os
import stat
from pathlib import Path
from urllib.request import url2pathname

from ovms_py.images import limits
from ovms_py.images.limits import Unusable, check_bytes

_LONGEST_PATH = 4096


def read_file(source: str, allowed: Path | None) -> bytes:
    """`source` is a path or a file: URL. A refusal tells nothing of what lies outside the folder."""
    if len(source) > _LONGEST_PATH or "\0" in source or not source:
        raise Unusable(f"this is neither a {limits.FORMATS} image in base64, nor a URL, nor a path")
    if allowed is None:
        raise Unusable("this server reads no files. Send a data: URL, or start it with --allowed_local_media_path")
    if source[:5].lower() == "file:":
        source = url2pathname(source[5:].removeprefix("//").removeprefix("localhost"))
    try:
        folder, path = Path(os.path.realpath(allowed)), Path(os.path.realpath(source))
        if not path.is_relative_to(folder):
            raise Unusable("the file is outside --allowed_local_media_path")
        return _read(_open_below(folder, path))
    except OSError as error:
        raise Unusable(f"the file cannot be read: {error.strerror}") from None
    except ValueError:
        raise Unusable("this is not a valid path") from None


def _open_below(folder: Path, path: Path) -> int:
    """Step by step and through no link, since one may have appeared after the path was resolved."""
    if os.open not in os.supports_dir_fd:  # Windows
        return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    descriptor = os.open(folder, os.O_RDONLY)
    for name in path.relative_to(folder).parts:
        parent = descriptor
        try:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


def _read(descriptor: int) -> bytes:
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise Unusable("the path is not that of a file")
        check_bytes(status.st_size)
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(limits.FILE_BYTES)
    finally:
        os.close(descriptor)
