"""The staging folder, in which a pull builds a model before one rename installs it.

.NAME.partial/             beside the destination NAME, and so on the same file system
    download/              fetched files, which outlive a failed pull so that the next one resumes
    XXXXXXXX/NAME          the new model, with the exporter's scratch files beside it
    XXXXXXXX/.finished/    once that is whole, so that it outlives a failed installation: a list of its files, and
                           copies of the small ones, which the user's may replace
    replaced/              the old model, only between two renames
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from ovms_py.model_files.filesystem import discard, flush, hard_link, make_scratch_folder, move, remove_tree, rename
from ovms_py.model_files.handover import handover
from ovms_py.model_files.layout import gguf_parts
from ovms_py.model_files.provenance import record_path
from ovms_py.repository.paths import backup_path
from ovms_py.repository.pull.sources import WEIGHT_SUFFIXES, FolderFiles, SourceFiles

logger = logging.getLogger(__name__)

_FINISHED = ".finished"
_MANIFEST = f"{_FINISHED}/.manifest"


@dataclass(frozen=True)
class Download:
    """A source's files, and the folder that holds those that were fetched."""

    files: SourceFiles
    folder: Path

    def fetch(self, names: Iterable[str]) -> None:
        self.files.fetch(names, self.folder)

    def move(self, names: Iterable[str], target: Path) -> None:
        _transfer(move, names, self.folder, target)

    def share(self, names: Iterable[str], target: Path) -> None:
        """They stay downloaded too, if the file system has hard links."""
        _transfer(_link_or_move, names, self.folder, target)


class Staging:
    """To be used under the destination's lock."""

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self.folder = destination.with_name(f".{destination.name}.partial")
        self._downloads = self.folder / "download"
        self._replaced = self.folder / "replaced"

    def recover(self) -> None:
        """Undoes what a pull left unfinished, but keeps its downloads, and a model that it finished."""
        if self._replaced.exists():
            with suppress(OSError):  # an empty folder may have been made in its place
                self._destination.rmdir()
            if os.path.lexists(self._destination):  # another copy, which may lack the old one's user files
                rename(self._replaced, saved := backup_path(self._destination))
                logger.warning("An interrupted pull had set the old folder aside. It is saved as %s.", saved)
            else:
                rename(self._replaced, self._destination)
        for leftover in set(self.folder.glob("*")) - {self._downloads, *self._finished()}:
            discard(leftover)
        for attempt in self._finished():
            for scratch in set(attempt.iterdir()) - {attempt / self._destination.name, attempt / _FINISHED}:
                discard(scratch)

    @cached_property
    def model(self) -> Path:
        """Where the new model is built. Each pull has its own, as a killed pull's exporter takes a moment to stop."""
        self.folder.mkdir(exist_ok=True)
        return make_scratch_folder(self.folder) / self._destination.name

    def download(self, files: SourceFiles) -> Download:
        """Drops what was fetched of another revision, so that two are never mixed."""
        name, revision = (hashlib.sha256(ascii(part).encode()).hexdigest()[:8] for part in (files.name, files.revision))
        if isinstance(files, FolderFiles):  # cheap to fetch again, so not kept
            return Download(files, self.model.with_name(f".source-{name}"))
        folder = self._downloads / f"{name}-{revision}"
        for other in set(self._downloads.glob(f"{name}-*")) - {folder}:
            discard(other)
        return Download(files, folder)

    def finish(self, recipe: str | None) -> None:
        """Flushes the new model, and marks it as whole. `recipe` stands for all that it was made from."""
        files = filter(Path.is_file, self.model.rglob("*"))
        sizes = {file.relative_to(self.model).as_posix(): file.stat().st_size for file in files}
        (copies := self.model.with_name(_FINISHED)).mkdir()
        _transfer(shutil.copyfile, (name for name in sizes if not _is_weights(name)), self.model, copies)
        flush([*self.model.rglob("*"), *copies.rglob("*")])
        (self.model.parent / _MANIFEST).write_text(json.dumps({"recipe": recipe, "sizes": sizes}), encoding="ascii")

    def resume(self, recipe: str | None) -> bool:
        """Takes over the model that an earlier pull finished from the same recipe, and drops any other."""
        is_resumed = False
        for attempt in self._finished():
            if recipe and not is_resumed and (files := self._intact_files(attempt, recipe)):
                for name, folder in files.items():
                    _transfer(_link_or_move, [name], folder, self.model)
                self.finish(recipe)
                is_resumed = True
            discard(attempt)
        return is_resumed

    def install(self, add_user_files: Callable[[Path], None]) -> None:
        """The user's files are added last, since they may change while the old folder is in use."""
        with handover(self._destination) as when_free:
            if self._destination.exists():
                when_free(self._try_old_folder)
            add_user_files(self.model)
            when_free(self._swap)
        if self._replaced.exists():
            with suppress(OSError):
                rename(self._replaced, self.model.with_name(".old"))  # so that `recover` does not bring it back

    def install_gguf(self, parts: Iterable[str], first: str) -> None:
        """Beside other files, one by one. The first part means "complete", so it is absent while the rest change."""
        others, aside = [name for name in parts if name != first], self.model.with_name(".old")
        old = [name for name in (first, *others) if others and os.path.lexists(self._destination / name)]
        renames = [(self._destination / name, aside / name) for name in old]
        renames += [(self.model / name, self._destination / name) for name in (*others, first)]
        for _, target in renames:
            target.parent.mkdir(parents=True, exist_ok=True)
        with handover(self._destination) as when_free:
            when_free(partial(_rename_all, renames))
        move(record_path(self.model / first), record_path(self._destination / first))

    def delete_destination(self) -> None:
        with handover(self._destination) as when_free:
            when_free(partial(self._destination.replace, self.model))  # so that nobody sees half a model
            when_free(partial(remove_tree, self.model.parent, 0))

    def delete_gguf(self, first: str) -> None:
        """With its other parts, and its record."""
        file = self._destination / first
        with handover(self._destination) as when_free:
            for path in (*gguf_parts(file), record_path(file)):
                when_free(partial(path.unlink, missing_ok=True))

    def holds_weights(self) -> bool:
        return any(set(WEIGHT_SUFFIXES) & set(path.suffixes) for path in self._downloads.rglob("*"))

    def finished_models(self) -> list[Path]:
        return [attempt / self._destination.name for attempt in self._finished()]

    def clear(self) -> None:
        discard(self.folder)

    def _finished(self) -> list[Path]:
        return [attempt for attempt in self.folder.glob("*") if (attempt / _MANIFEST).exists()]

    def _intact_files(self, attempt: Path, recipe: str) -> dict[str, Path]:
        """The folder that holds each file of its model. Empty if the recipe is another, or a file is lost."""
        with suppress(OSError, ValueError):
            manifest = json.loads((attempt / _MANIFEST).read_bytes())
            sizes = manifest["sizes"]
            files = {name: attempt / (self._destination.name if _is_weights(name) else _FINISHED) for name in sizes}
            if manifest["recipe"] == recipe and all(
                (files[name] / name).stat().st_size == sizes[name] for name in sizes
            ):
                return files
        return {}

    def _try_old_folder(self) -> None:
        """Only a rename tells whether a folder can be renamed."""
        if not self._replaced.exists():
            self._destination.replace(self._replaced)
        self._replaced.replace(self._destination)

    def _swap(self) -> None:
        aside = [(self._destination, self._replaced)] if self._destination.exists() else []
        _rename_all([*aside, (self.model, self._destination)])


def _rename_all(renames: Sequence[tuple[Path, Path]]) -> None:
    """If one fails, those before it are undone."""
    undo = ExitStack()
    try:
        for path, target in renames:
            path.replace(target)
            undo.callback(rename, target, path)
    except OSError:
        undo.close()
        raise


def _transfer(put: Callable[[Path, Path], object], names: Iterable[str], folder: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        put(folder / name, target / name)


def _link_or_move(file: Path, target: Path) -> None:
    try:
        hard_link(file, target)
    except OSError:
        move(file, target)


def _is_weights(name: str) -> bool:
    return name.endswith(WEIGHT_SUFFIXES)
