"""The staging folder, in which a pull builds a model before one rename installs it.

.NAME.partial/             beside the destination NAME, and so on the same file system
    download/              fetched files, which outlive a failed pull so that the next one resumes
    tmpXXXXXXXX/NAME       the new model, with the exporter's scratch files beside it
    replaced/              the old model, only between the two renames of `install`
"""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ovms_py.model_files.provenance import record_path
from ovms_py.repository.paths import backup_path
from ovms_py.repository.pull.sources import WEIGHT_SUFFIXES, FolderFiles, SourceFiles

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """A source's files, and the folder that holds those that were fetched."""

    files: SourceFiles
    folder: Path

    def fetch(self, names: Iterable[str]) -> None:
        self.files.fetch(names, self.folder)

    def move(self, names: Iterable[str], target: Path) -> None:
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).replace(target / name)


class Staging:
    """To be used under the destination's lock."""

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self.folder = destination.with_name(f".{destination.name}.partial")
        self._downloads = self.folder / "download"
        self._replaced = self.folder / "replaced"

    def recover(self) -> None:
        """Undoes what a pull left unfinished, but keeps its downloads."""
        if self._replaced.exists():
            with suppress(OSError):  # an empty folder may have been made in its place
                self._destination.rmdir()
            if os.path.lexists(self._destination):  # another copy, which may lack the old one's user files
                self._replaced.rename(saved := backup_path(self._destination))
                logger.warning("An interrupted pull had set the old folder aside. It is saved as %s.", saved)
            else:
                self._replaced.rename(self._destination)
        for leftover in self.folder.glob("*"):
            if leftover != self._downloads:
                shutil.rmtree(leftover, ignore_errors=True)

    @cached_property
    def model(self) -> Path:
        """Where the new model is built. Each pull has its own, as a killed pull's exporter takes a moment to stop."""
        self.folder.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.folder)) / self._destination.name

    def download(self, files: SourceFiles) -> Download:
        """Drops what was fetched of another revision, so that two are never mixed."""
        name, revision = (hashlib.sha256(ascii(part).encode()).hexdigest()[:8] for part in (files.name, files.revision))
        if isinstance(files, FolderFiles):  # cheap to fetch again, so not kept
            return Download(files, self.model.with_name(f".source-{name}"))
        folder = self._downloads / f"{name}-{revision}"
        for other in set(self._downloads.glob(f"{name}-*")) - {folder}:
            shutil.rmtree(other, ignore_errors=True)
        return Download(files, folder)

    def install(self) -> None:
        """The new model must be flushed, and hold all that is to be kept of the old folder."""
        if self._destination.exists():
            self._destination.rename(self._replaced)
        self.model.rename(self._destination)
        if self._replaced.exists():
            self._replaced.rename(self.model)  # so that `recover` deletes it, and does not restore it

    def install_gguf(self, parts: Iterable[str], first: str) -> None:
        """Beside other files, one by one. The first part means "complete", so it is absent while the rest change."""
        if others := [name for name in parts if name != first]:
            (self._destination / first).unlink(missing_ok=True)
        for file in (*(self.model / name for name in others), self.model / first, record_path(self.model / first)):
            target = self._destination / file.relative_to(self.model)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)

    def holds_weights(self) -> bool:
        return any(set(WEIGHT_SUFFIXES) & set(path.suffixes) for path in self._downloads.rglob("*"))

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def flush(paths: Iterable[Path]) -> None:
    """After a power cut, a rename must not have reached the disk before the files did."""
    for path in filter(Path.is_file, paths):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
