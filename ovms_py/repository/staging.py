"""Changing a folder of the repository whole or not at all: under a lock, in a hidden folder beside it, by a rename."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ovms_py.model_files.provenance import record_path
from ovms_py.repository.paths import backup_path

logger = logging.getLogger(__name__)


@contextmanager
def locked(folder: Path, holder: str = "pull into") -> Iterator[None]:
    """Leaves neither the lock's file behind, nor the empty folders that were made for it."""
    from filelock import FileLock, Timeout  # like the hub's client, too slow to import for a model that is there

    made = [parent for parent in folder.parents if not parent.exists()]
    path = folder.with_name(f".{folder.name}.lock")
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another %s %s", holder, folder)
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # while it is held: filelock does not count a lock on a file that is gone
            path.unlink()
        lock.release()
        with suppress(OSError):
            for parent in made:
                parent.rmdir()


class Staging:
    """To be used under the destination's lock."""

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self.folder = destination.with_name(f".{destination.name}.partial")
        self.downloads = self.folder / "download"
        self._replaced = self.folder / "replaced"

    def recover(self) -> None:
        """Undoes what a pull left unfinished, but keeps its downloads."""
        if self._replaced.exists():
            with suppress(OSError):  # an empty folder may have been made in its place
                self._destination.rmdir()
            if os.path.lexists(self._destination):  # which need not have the user's files from the old one
                self._replaced.rename(saved := backup_path(self._destination))
                logger.warning("An interrupted pull had set the old folder aside. It is saved as %s.", saved)
            else:
                self._replaced.rename(self._destination)
        for leftover in self.folder.glob("*"):
            if leftover != self.downloads:
                shutil.rmtree(leftover, ignore_errors=True)

    def new_model(self) -> Path:
        """In a folder of its own, since the exporter of a killed pull may take a moment to notice and stop writing."""
        self.folder.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.folder)) / self._destination.name

    def install(self, model: Path) -> None:
        """`model` must be flushed, and hold all that is to be kept of the old folder."""
        if self._destination.exists():
            self._destination.rename(self._replaced)
        model.rename(self._destination)
        if self._replaced.exists():
            self._replaced.rename(model)  # where it counts as a leftover

    def add_gguf(self, model: Path, parts: Iterable[str], first: str) -> None:
        """Puts one GGUF model beside others. Its first part means "complete", so it is absent while the rest change."""
        if others := [name for name in parts if name != first]:
            (self._destination / first).unlink(missing_ok=True)
        for file in (*(model / name for name in others), model / first, record_path(model / first)):
            target = self._destination / file.relative_to(model)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)

    def holds_weights(self) -> bool:
        return any({".safetensors", ".bin", ".gguf"} & set(path.suffixes) for path in self.downloads.rglob("*"))

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def flush(paths: Iterable[Path]) -> None:
    """After a power cut, a rename must not have reached the disk before the files did."""
    for path in filter(Path.is_file, paths):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
