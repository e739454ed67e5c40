"""The files of a model on a Hugging Face hub."""

import hashlib
import logging
import re
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils.tqdm import disable_progress_bars

from ovms_py.errors import SetupError
from ovms_py.model_files.filesystem import SCAN_SECONDS, retry
from ovms_py.progress import human_size
from ovms_py.repository.paths import stays_inside
from ovms_py.repository.pull import hub_client, transfer
from ovms_py.repository.pull.resources import require_disk
from ovms_py.repository.pull.sources import WEIGHT_SUFFIXES, SourceFiles

logger = logging.getLogger(__name__)

_ANNOUNCED_BYTES = 10_000_000


class HubFiles(SourceFiles):
    """All files come from one commit: the one that the revision named when this object was made."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._requested = name, revision
        with self._asking():
            info = hub_client.model_info(name, revision)
        self.revision = info.sha or revision
        files = [file for file in info.siblings or () if stays_inside(file.rfilename)]
        self.sizes: dict[str, int | None] = {file.rfilename: file.size for file in files}
        self._digests = {file.rfilename: file.lfs.sha256 for file in files if file.lfs}

    def fetch(self, names: Iterable[str], folder: Path) -> None:
        """Resumes where an earlier attempt stopped, also in mid-file."""
        names = [name for name in names if not (folder / name).exists()]
        folder.mkdir(parents=True, exist_ok=True)
        needed = self.bytes_to_fetch(names, folder)
        require_disk(needed, folder)
        meter = transfer.Meter(self.size_of(names) - needed, self.size_of(names))
        for name in names:
            meter.file = name
            meter.advance(0)
            with self._asking():
                self._fetch(name, folder / name, meter)

    def size_of(self, names: Iterable[str]) -> int:
        """Some mirrors list no sizes, and are asked for those of the weights one by one."""
        names = list(names)
        for name in names:
            if self.sizes[name] is None and name.endswith(WEIGHT_SUFFIXES):
                with self._asking():
                    about = huggingface_hub.get_hf_file_metadata(self._url(name), retry_on_errors=True)
                self.sizes[name] = about.size
                if about.etag and re.fullmatch("[0-9a-f]{64}", about.etag):
                    self._digests[name] = about.etag
        return super().size_of(names)

    def bytes_to_fetch(self, names: Iterable[str], folder: Path) -> int:
        absent = [name for name in names if not (folder / name).exists()]
        return max(self.size_of(absent) - sum(transfer.received(folder / name) for name in absent), 0)

    def start_of(self, name: str, size: int) -> bytes:
        with self._asking():
            return transfer.start_of(self._url(name), size)

    def _fetch(self, name: str, path: Path, meter: transfer.Meter) -> None:
        size, partial = self.sizes[name], transfer.partial_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if had := transfer.received(path):
            logger.info("Resuming %s after %s", name, human_size(had))
        elif (size or 0) >= _ANNOUNCED_BYTES or name.endswith((".safetensors", ".gguf")):
            logger.info("Downloading %s%s", name, f" ({human_size(size)})" if size else "")
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.revision), str):
            shutil.copyfile(cached, partial)
            meter.advance((size or 0) - had)
        elif (size or 0) > constants.MAX_HTTP_DOWNLOAD_SIZE:  # the hub serves these only over its own protocol
            disable_progress_bars()
            whole = huggingface_hub.hf_hub_download(self.name, name, revision=self.revision, local_dir=path.parent)
            retry(lambda: Path(whole).replace(partial), SCAN_SECONDS)
            meter.advance((size or 0) - had)
        else:
            transfer.download(self._url(name), partial, size, meter)
        if size not in (None, partial.stat().st_size) or not self._has_digest(name, partial):
            retry(partial.unlink)
            raise SetupError(f"{name} of {self.name} arrived incomplete or damaged. Pull again to go on.")
        retry(lambda: partial.replace(path), SCAN_SECONDS)

    def _has_digest(self, name: str, path: Path) -> bool:
        with path.open("rb") as file:
            return name not in self._digests or hashlib.file_digest(file, "sha256").hexdigest() == self._digests[name]

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.name, name, revision=self.revision)

    def _asking(self) -> AbstractContextManager[None]:
        return hub_client.asking(self.name, self._requested)
