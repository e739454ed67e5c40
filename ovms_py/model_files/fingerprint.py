"""Whether a model's files have changed. Nothing else decides that.

A file has changed if its content has. Its size and date prove nothing: a fine-tune has its base's size, and archives
and container layers fix every date. Its status only tells when its content is worth reading again.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from ovms_py.errors import SetupError
from ovms_py.model_files.layout import files_of
from ovms_py.settings import ModelSettings

# An export writes these together, and one model's do not work with another's.
_EXPORTED = ("openvino_*.xml", "openvino_*.bin", "tokenizer.json", "config.json", "*.gguf")
_REPLACEABLE_ALONE = ("openvino_*model.bin", "config.json")
_PART_OF_A_COPY = (*_EXPORTED, "tokenizer_config.json", "generation_config.json", "chat_template.jinja")


class Stamp(NamedTuple):
    """A file's status."""

    folder: int  # the inode of its folder
    inode: int
    size: int
    modified: int
    changed: int
    links: int

    def is_untouched_since(self, before: "Stamp") -> bool:
        """Making or removing a hard link changes the time of change too."""
        return self == before or (self.links != before.links and self[:4] == before[:4])


Stamps = Mapping[Path, Stamp]


def stamps_of(model: ModelSettings) -> Stamps:
    """Of all the files that a load of it reads. It is cheap enough to poll."""
    files = [file for path in model.paths for file in files_of(path)]
    return _stamps([*files, *model.voices.values(), *filter(None, [model.chat_template])])


@dataclass(frozen=True)
class Fingerprint:
    """Its methods block while they read the files whose status has changed."""

    model: ModelSettings
    stamps: Stamps
    digests: Mapping[Path, str]
    last_whole: Stamps  # from before any edits, each of which may have been the start of a copy

    @classmethod
    def take(cls, model: ModelSettings, previous: "Fingerprint | None" = None) -> "Fingerprint":
        """Raises SetupError while another model is partly copied over the `previous` one."""
        stamps = last_whole = stamps_of(model)
        if previous and [file for path in model.paths for file in previous._not_yet_copied(path)]:
            last_whole = {file: previous.last_whole.get(file, stamp) for file, stamp in stamps.items()}
        return cls(model, stamps, {file: _digest(file, stamp) for file, stamp in stamps.items()}, last_whole)

    def changed(self, *, templates: bool = True) -> set[Path]:
        """The files that were added or removed, or whose content differs."""
        now = stamps_of(self.model)
        files = now.keys() | self.stamps.keys()
        if not templates:
            files = {file for file in files if file.suffix != ".jinja" and file != self.model.chat_template}
        return {file for file in files if self._differs(file, now.get(file))}

    def overwritten(self) -> list[Path]:
        """The files that were written into, as `cp` does, and not replaced by others of their name."""
        pairs = ((file, self.stamps[file], now) for file, now in _stamps(self.stamps).items())
        same = ((file, before, now) for file, before, now in pairs if now.inode == before.inode)
        return [file for file, before, now in same if now.modified != before.modified or self._differs(file, now)]

    def _not_yet_copied(self, path: Path) -> list[Path]:
        """The files of the model at `path` that a copy over it would have written. Raises SetupError in mid-copy."""
        home, now = path if path.is_dir() else path.parent, _stamps(self.last_whole)
        files = {file for file in now if file.parent == home and now[file].folder == self.last_whole[file].folder}
        parts = _named(files, _PART_OF_A_COPY if path.is_dir() else ["*.gguf"])
        old = [file for file in parts if now[file].is_untouched_since(self.last_whole[file])]
        new = files & self.changed()
        is_edit = len(new) == 1 and _named(new, _REPLACEABLE_ALONE)
        if old and _named(new, _EXPORTED) and not is_edit:
            raise SetupError(
                f"{home} holds files of two models: {_named(new, _EXPORTED)[0].name} is new, but not "
                f"{', '.join(file.name for file in old)}. Finish copying the new model. If those belong to it as they "
                "are, touch them or restart the server."
            )
        return old

    def _differs(self, file: Path, now: Stamp | None) -> bool:
        before = self.stamps.get(file)
        if now is None or before is None or now.size != before.size:
            return True
        return now != before and _digest(file, now) != self.digests[file]


def content_digest(files: Iterable[Path]) -> str:
    """Of these files' names and contents."""
    digests = sorted((file.name, _digest(file, stamp)) for file, stamp in _stamps(files).items())
    return xxh3_128(ascii(digests).encode()).hexdigest()


def _digest(file: Path, stamp: Stamp) -> str:
    try:
        return _read_digest(file, stamp)
    except OSError:  # a load names what it cannot read. This is not cached, since the file may only be in use
        return ""


@lru_cache(maxsize=4096)
def _read_digest(file: Path, stamp: Stamp) -> str:
    with file.open("rb") as content:
        return file_digest(content, xxh3_128).hexdigest()


def _stamps(files: Iterable[Path]) -> Stamps:
    stamps = {}
    for file in files:
        with suppress(OSError):
            status, folder = file.stat(), file.parent.stat().st_ino
            stamps[file] = Stamp(
                folder, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink
            )
    return stamps


def _named(files: Iterable[Path], patterns: Iterable[str]) -> list[Path]:
    return sorted(file for file in files if any(fnmatch(file.name, pattern) for pattern in patterns))
