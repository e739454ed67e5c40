"""Which version of its files a model was loaded from.

The server, the worker and the pre-flight each read them at a time of their own, and must all read the same.
"""

import asyncio
import glob
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ovms_py.settings import ModelSettings

# Neither hidden files nor a compile cache, which a load writes itself, nor the graph, which is part of the catalog.
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_IN_A_FOLDER = ("*.json", "[0-9]_*/*.json", "openvino_*.xml", "openvino_*.bin", *_TEMPLATES)
_BESIDE_A_GGUF = ("generation_config.json", *_TEMPLATES)


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int  # a copy can keep the other three: a fine-tune has its base's size, and some builds fix every date


Snapshot = Mapping[Path, Stamp]


async def take_snapshot(model: ModelSettings) -> Snapshot:
    return await asyncio.to_thread(lambda: dict(_stamps(model)))


def overwritten(before: Snapshot, now: Snapshot) -> list[Path]:
    """The files that were written into, as `cp` does, and not replaced by others of their name."""
    pairs = ((file, before[file], now[file]) for file in before.keys() & now.keys())
    return [file for file, a, b in pairs if a.inode == b.inode and (a.size, a.modified) != (b.size, b.modified)]


@dataclass(frozen=True)
class Origin:
    """What a process that starts later than its model has to agree with."""

    model: ModelSettings
    files: Snapshot
    reload: Callable[[], Awaitable[None]]  # puts a whole new model in this one's place, or raises SetupError

    async def has_changed(self, matters: Callable[[Path], bool]) -> bool:
        now = await take_snapshot(self.model)
        return any(matters(file) for file, _ in self.files.items() ^ now.items())


def _stamps(model: ModelSettings) -> Iterator[tuple[Path, Stamp]]:
    for file in _files(model):
        with suppress(OSError):  # a load names what it cannot read
            status = file.stat()
            yield file, Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _files(model: ModelSettings) -> Iterator[Path]:
    for path in (model.path, *([model.draft.path] if model.draft else [])):
        if path.suffix == ".gguf":
            first_part = glob.escape(path.name)
            yield from _matches(path.parent, first_part.replace("-00001-of-", "-*-of-"), *_BESIDE_A_GGUF)
        yield from _matches(path, *_IN_A_FOLDER)
    if model.chat_template:
        yield model.chat_template


def _matches(folder: Path, *patterns: str) -> Iterator[Path]:
    # Unlike Path.glob, this skips hidden names, and never fails on a folder that is being moved.
    return (folder / name for pattern in patterns for name in glob.glob(pattern, root_dir=folder))  # noqa: PTH207
