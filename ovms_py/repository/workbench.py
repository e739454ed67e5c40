"""Where one pull keeps the files that it fetches, and builds its model."""

import hashlib
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ovms_py.model_files.sentence_modules import module_files, read_modules
from ovms_py.repository.origin import Folder, Origin
from ovms_py.repository.source import Source
from ovms_py.repository.staging import Staging


def open_origin(source: Source) -> Origin:
    if source.folder:
        return Folder(source.folder)
    from ovms_py.repository.hub import Remote

    return Remote(source.name, source.revision)


@dataclass(frozen=True)
class Files:
    origin: Origin
    folder: Path  # has those that were fetched

    def fetch(self, names: Iterable[str]) -> None:
        self.origin.fetch(names, self.folder)

    def fetch_modules(self) -> list[str]:
        """An embedder's sentence-transformers files, once its descriptions are here. Refuses what cannot be served."""
        self.fetch(names := module_files(self.folder, self.origin.sizes))
        read_modules(self.folder, self.origin.name)
        return names

    def move(self, names: Iterable[str], target: Path) -> None:
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).replace(target / name)


class Workbench:
    def __init__(self, staging: Staging) -> None:
        self._downloads = staging.downloads
        self.model = staging.new_model()

    def open(self, source: Source) -> Files:
        return self.take(open_origin(source))

    def take(self, origin: Origin) -> Files:
        """Downloads outlive a pull. Those of another revision are dropped, so that two are never mixed."""
        name, revision = (
            hashlib.sha256(ascii(part).encode()).hexdigest()[:8] for part in (origin.name, origin.revision)
        )
        if isinstance(origin, Folder):
            return Files(origin, self.model.with_name(f".source-{name}"))
        folder = self._downloads / f"{name}-{revision}"
        for other in set(self._downloads.glob(f"{name}-*")) - {folder}:
            shutil.rmtree(other, ignore_errors=True)
        return Files(origin, folder)
