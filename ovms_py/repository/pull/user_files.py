"""Keeping the user's files when a model is pulled again.

A pull replaces only what a pull wrote, which the digests in provenance.json prove. Every other file stays under its
name, or is saved as FILE.previous if the new model has a file of that name or would read it as one of its own.
"""

import errno
import hashlib
import logging
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePosixPath

from ovms_py.errors import SetupError
from ovms_py.model_files.filesystem import flush, hard_link, link_or_copy, retry
from ovms_py.model_files.provenance import Provenance, record_path
from ovms_py.repository.config.graph import GRAPH_FILE, Graph, read_graph, write_graph
from ovms_py.repository.config.model_settings import default_graph
from ovms_py.repository.paths import backup_path, locate

logger = logging.getLogger(__name__)

# What the server reads from a model's folder. Left over from the old model, it would change the new one's answers.
_EDITABLE = ("chat_template.jinja", "additional_chat_templates/*.jinja", "generation_config.json")
_WEIGHTS = ("openvino_*model.xml", "openvino_*model.bin")
_METADATA = (
    *("config.json", "chat_template.json", "preprocessor_config.json", "processor_config.json", "model_index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("openvino_*tokenizer.xml", "openvino_*tokenizer.bin"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *("[0-9]_*/config.json", "[0-9]_*/model.safetensors", "[0-9]_*/pytorch_model.bin"),
)
# What the server derives from a model, and makes again.
_CACHES = (
    *(".batching-checks", ".int8-activations", ".int8-products", ".positions", ".text-only"),
    *(".from-embeddings", ".from-ids", ".from-ids-stateful", ".logits-hook", ".converted"),
    *(".from-sheets", ".kept-images", ".vocabulary", ".sampled-padding", ".snake"),
)
# The options of a graph that suit only the model that they were chosen for.
_MODEL_OPTIONS = ("tool_parser", "reasoning_parser", "pooling", "draft_models_path")


class _History(Enum):
    """Why a file counts as the user's. The values are for the log."""

    ADDED = "was added after the last pull"
    EDITED = "was changed after the last pull"
    UNKNOWN = "may hold changes of yours"


def digests_of(model: Path, pattern: str = "*") -> dict[str, str]:
    """The SHA-256 of each file that a pull wrote. It tells later which files the user has added or changed."""
    files = (path for path in sorted(model.rglob(pattern)) if path.is_file() and path != record_path(model))
    return {path.relative_to(model).as_posix(): _digest(path) for path in files}


def own_files(folder: Path, pulled: Mapping[str, str | None], largest: float) -> Iterator[str]:
    """Those that the digests in `pulled` do not prove a pull's. One of more than `largest` bytes is not read."""
    for name in _names(folder, folder):
        path, digest = folder / name, pulled.get(name)
        if set(PurePosixPath(name).parts) & set(_CACHES):
            continue
        if not digest or is_link(path) or (path.stat().st_size <= largest and _digest(path) != digest):
            yield name


class UserFiles:
    """The files in the folder `old` that a pull cannot prove to have written. `old` is never changed, only added to.

    `record` is the old model's provenance, and `fresh` has the digests of the new model's files.
    """

    def __init__(
        self, old: Path, record: Provenance | None, fresh: Mapping[str, str | None], is_same_source: bool
    ) -> None:
        self._old, self._fresh, self._is_same_source = old, fresh, is_same_source
        self._has_record, self._pulled = record is not None, record.files if record else None

    def carry_to(self, new: Path) -> None:
        """Links them into the new model, so that the old folder stays whole until it is replaced."""
        if not self._old.is_dir():
            return
        # Weights are slow to hash, so the small files, which people edit, come last.
        names = sorted(_names(self._old, self._old), key=lambda name: -(self._old / name).lstat().st_size)
        replaceable = {self._old / name for name in names if self._is_replaceable(name)}
        replaceable |= {self._old / name for name in _CACHES if _is_folder(self._old / name)}
        replaceable |= {record_path(self._old)} if self._has_record else set()
        stayed = self._carry_folder(self._old, new, replaceable)
        if shown := sorted({PurePosixPath(name).parts[0] for name in stayed}):
            logger.info("Keeping the other files in the folder: %s", ", ".join(shown))

    def save_in_place(self, first_part: str) -> None:
        """Before the parts of a GGUF model are written over, one by one."""
        record = [] if self._has_record else [record_path(self._old / first_part).relative_to(self._old).as_posix()]
        for name in (*self._fresh, *record):
            if os.path.lexists(self._old / name) and not self._is_replaceable(name):
                self._save(name, self._old)

    def _is_replaceable(self, name: str) -> bool:
        """Whether it is unchanged since the last pull, or equal to the new model's file."""
        path, digests = self._old / name, [(self._pulled or {}).get(name), self._fresh.get(name)]
        return any(digests) and path.is_file() and not path.is_symlink() and _digest(path) in digests

    def _carry_folder(self, folder: Path, new: Path, replaceable: set[Path]) -> list[str]:
        """Returns the names that were carried over unchanged, for the log."""
        stayed, entries, target = [], sorted(folder.iterdir()), new / folder.relative_to(self._old)
        target.mkdir(exist_ok=True)
        for entry in (entry for entry in entries if entry not in replaceable):
            name = entry.relative_to(self._old).as_posix()
            if _is_folder(entry) and not (new / name).is_file():
                stayed += self._carry_folder(entry, new, replaceable)
            elif name == GRAPH_FILE:
                self._carry_graph(new)
            elif _matches(name, _EDITABLE) and self._is_same_source and self._history(name) is not _History.UNKNOWN:
                _keep_setting(entry, new / name)
            elif os.path.lexists(new / name) or self._would_mislead(name):
                self._save(name, new)
            else:
                _link(entry, new / name)
                stayed.append(name)
        if entries and not any(target.iterdir()):  # it held only pulled files, which the source no longer has
            target.rmdir()
        else:
            _copy_access(folder, target)
        return stayed

    def _history(self, name: str) -> _History:
        """Older records have only top-level names, and few digests."""
        if self._pulled is None:
            return _History.UNKNOWN
        if self._pulled.get(name):
            return _History.EDITED
        return _History.UNKNOWN if self._pulled.keys() & {name, PurePosixPath(name).parts[0]} else _History.ADDED

    def _would_mislead(self, name: str) -> bool:
        """Whether the server would take it for a part of the new model, though nobody put it there for that model."""
        is_deliberate = self._is_same_source and self._history(name) is _History.ADDED
        return _matches(name, _WEIGHTS) or (_matches(name, _EDITABLE + _METADATA) and not is_deliberate)

    def _carry_graph(self, new: Path) -> None:
        old, path = self._old / GRAPH_FILE, new / GRAPH_FILE
        before, fresh = readable_graph(self._old), read_graph(path)
        is_for_another = before and not self._is_same_source and any(map(before.options.get, _MODEL_OPTIONS))
        if not before or before.is_older or before.kind != fresh.kind or is_for_another:
            self._save(GRAPH_FILE, new)
        elif _has_stale_pooling(before, self._old, fresh):
            self._save(GRAPH_FILE, new)
            write_graph(path, fresh.kind, {key: value for key, value in before.options.items() if key != "pooling"})
            logger.info("The new %s has its settings, and the new model's pooling.", GRAPH_FILE)
        elif locate(before.options["models_path"], self._old) == locate(fresh.options["models_path"], self._old):
            _keep_setting(old, path)
        else:
            self._save(GRAPH_FILE, new)
            shutil.copyfile(old, path)
            write_graph(path, fresh.kind, {"models_path": fresh.options["models_path"]})
            logger.info("The new %s has its settings, and names the new weights.", GRAPH_FILE)

    def _save(self, name: str, folder: Path) -> None:
        copy = backup_path(folder / name, (self._old / name).parent)
        _link(self._old / name, copy)
        logger.warning("%s %s, so it is saved as %s.", name, self._history(name).value, copy.name)


def _names(folder: Path, root: Path) -> Iterator[str]:
    for entry in folder.iterdir():
        yield from _names(entry, root) if _is_folder(entry) else [entry.relative_to(root).as_posix()]


def _has_stale_pooling(before: Graph, old: Path, fresh: Graph) -> bool:
    """Whether it is what the last pull wrote for the old model, and the new one pools otherwise."""
    if (pooling := before.options.get("pooling")) not in (None, fresh.options.get("pooling")):
        with suppress(SetupError):
            return bool(pooling == default_graph(old, before.kind).options.get("pooling"))
    return False


def _keep_setting(original: Path, fresh: Path) -> None:
    retry(lambda: fresh.unlink(missing_ok=True))
    _link(original, fresh)
    logger.info("Keeping the settings in %s. Delete it first to get the source's.", original.name)


def _link(original: Path, copy: Path) -> None:
    """Makes hard links where the file system has them, and otherwise copies."""
    if is_link(original):
        _copy_link(original, copy)
    elif original.is_dir():
        copy.mkdir()
        for entry in original.iterdir():
            _link(entry, copy / entry.name)
        _copy_access(original, copy)
    else:
        try:
            hard_link(original, copy)
        except OSError as error:
            if error.errno == errno.EXDEV:  # deleting the old model would empty that volume
                raise SetupError(f"{original} is mounted from elsewhere. Unmount it, and pull again.") from None
            shutil.copyfile(original, copy)
            flush([copy])
            _copy_access(original, copy)


def _copy_link(original: Path, copy: Path) -> None:
    """A user who may not make symbolic links gets a junction for a folder, and a hard link or a copy for a file."""
    try:
        copy.symlink_to(original.readlink(), target_is_directory=original.is_dir())
    except OSError:
        if original.is_file():
            link_or_copy(original.resolve(), copy)
        elif sys.platform == "win32":
            import _winapi

            _winapi.CreateJunction(str(original.resolve()), str(copy))
        else:
            raise


def _copy_access(original: Path, copy: Path) -> None:
    """What was private stays so, and a pull by root leaves its owner able to use it."""
    with suppress(OSError):  # not every file system has modes, and only root may give a file away
        shutil.copymode(original, copy)
        if hasattr(os, "chown"):
            os.chown(copy, original.stat().st_uid, original.stat().st_gid)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not is_link(path)


def is_link(path: Path) -> bool:
    """A junction is Windows' link to a folder, which any user may make."""
    is_junction = sys.platform == "win32" and path.lstat().st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT
    return is_junction or path.is_symlink()


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in patterns)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def readable_graph(folder: Path) -> Graph | None:
    try:
        return read_graph(folder / GRAPH_FILE)
    except SetupError:
        return None
