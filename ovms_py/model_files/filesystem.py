"""File operations that work under Windows' rules too.

There a file that is open may not be renamed, replaced or deleted, and no folder above it can be renamed. Virus scanners
and indexers open each new file for a moment. A read-only file cannot be deleted, and few users may make symbolic links.
"""

import logging
import os
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ovms_py.progress import TICK_SECONDS, Phase, Progress, report

logger = logging.getLogger(__name__)

BRIEF_SECONDS = 2.0  # for which an operation is tried again while a file is in use
SCAN_SECONDS = 120.0  # the same for new weights, which a virus scanner may read whole

# Access denied, sharing violation, lock violation, folder not empty (of files whose deletion is pending), file mapped.
_IN_USE = (5, 32, 33, 145, 1224)


def is_in_use(error: BaseException) -> bool:
    """Whether an open file may be the cause. Windows reports some such cases just as it does a lack of rights."""
    return getattr(error, "winerror", None) in _IN_USE


def retry(operation: Callable[[], object], seconds: float | None = None) -> None:
    """Tries again for as long as a file is in use, but for `seconds` at most."""
    deadline, pause = time.monotonic() + (BRIEF_SECONDS if seconds is None else seconds), 0.01
    while True:
        try:
            operation()
            return
        except OSError as error:
            if not is_in_use(error) or time.monotonic() >= deadline:
                raise
        time.sleep(pause := min(2 * pause, 0.25))


def rename(path: Path, target: Path) -> None:
    """Replaces a file that has the target's name."""
    retry(lambda: path.replace(target))


def move(file: Path, target: Path) -> None:
    """A file that stays in use is copied, so this is only for a target that nobody reads yet."""
    try:
        rename(file, target)
    except OSError as error:
        if not is_in_use(error):
            raise
        shutil.copyfile(file, target)


def hard_link(file: Path, link: Path) -> None:
    """Raises OSError where there can be none."""
    # Deleting such a link would mean making the file writable, under all of its names.
    if sys.platform == "win32" and not file.stat().st_mode & stat.S_IWRITE:
        raise PermissionError(f"{file} is read-only")
    os.link(file, link)


def link_or_copy(file: Path, link: Path) -> None:
    """For a file that is only read: a relative symbolic link, or else a hard link, or else a copy."""
    link.unlink(missing_ok=True)
    with suppress(OSError, ValueError):  # no relative path leads to another drive
        link.symlink_to(os.path.relpath(file.parent.resolve() / file.name, link.parent.resolve()))
    if not link.exists():
        link.unlink(missing_ok=True)
        try:
            hard_link(file.resolve(), link)
        except OSError:
            shutil.copyfile(file, link)


def make_scratch_folder(parent: Path, prefix: str = "") -> Path:
    """Like mkdtemp. But on Windows that gives the folder a private ACL, which files keep when they are moved out."""
    folder = parent / (prefix + secrets.token_hex(4))
    folder.mkdir()
    folder.chmod(0o700)  # leaves a Windows ACL alone
    return folder


def remove_tree(folder: Path, seconds: float | None = None) -> None:
    """Deletes all that it can, read-only files too, before it raises OSError. The folder need not exist."""

    def remove() -> None:
        errors: list[OSError] = []

        def on_error(function: Callable[[str], object], name: str, raised: Any) -> None:
            with suppress(OSError):
                if is_in_use(raised[1]) and not (path := Path(name)).lstat().st_mode & stat.S_IWRITE:
                    path.chmod(stat.S_IRWXU)
                    function(name)
                    return
            if not isinstance(raised[1], FileNotFoundError):
                errors.append(raised[1])

        shutil.rmtree(folder, onerror=on_error)
        if errors:
            raise errors[0]

    retry(remove, seconds)


def discard(folder: Path, seconds: float | None = None) -> None:
    """Deletes as much of it as can be."""
    with suppress(OSError):
        remove_tree(folder, seconds)


@contextmanager
def locked(folder: Path, holder: str = "pull into") -> Iterator[None]:
    """Holds a lock file beside `folder`, and then removes it and any empty folders that were made for it."""
    from filelock import FileLock, Timeout  # slow to import, and a model that is already there needs no lock

    made = [parent for parent in folder.parents if not parent.exists()]
    path = folder.with_name(f".{folder.name}.lock")
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another %s %s", holder, folder)
    while not lock.is_locked:
        report(Progress(Phase.PREPARE, "waiting for another pull"))
        with suppress(Timeout, FileNotFoundError):  # the holder removes the file as it lets go
            lock.acquire(timeout=TICK_SECONDS)
    try:
        yield
    finally:
        with suppress(OSError):  # safe before the release: filelock retries a lock on a deleted file
            path.unlink()
        lock.release()
        with suppress(OSError):
            for parent in made:
                parent.rmdir()


def flush(paths: Iterable[Path]) -> None:
    """After a power cut, a rename must not have reached the disk before the files did."""
    for path in filter(Path.is_file, paths):
        try:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        except PermissionError:  # read-only, or in use. Windows flushes only a file that is open for writing
            with suppress(OSError), path.open("rb") as readable:
                os.fsync(readable.fileno())
