"""Bringing a model into the repository, updating it and deleting it, each whole or not at all."""

import errno
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.model_files.layout import TEXT_GRAPH, language_graph
from ovms_py.model_files.provenance import Provenance, read_provenance, record_path, write_provenance
from ovms_py.repository import kept
from ovms_py.repository.assembly import assemble
from ovms_py.repository.catalog import list_models
from ovms_py.repository.export.stages import ExportSettings
from ovms_py.repository.graph import GRAPH_FILE, read_graph
from ovms_py.repository.model_settings import model_settings
from ovms_py.repository.needs import NoRoom
from ovms_py.repository.origin import Folder, Origin
from ovms_py.repository.recognition import refuse_other_kinds
from ovms_py.repository.source import NEWEST, Source, is_stored_name
from ovms_py.repository.staging import Staging, flush, locked
from ovms_py.repository.workbench import Workbench, open_origin

logger = logging.getLogger(__name__)


def pull(source: Source, destination: Path, *, overwrite: bool = False, update: bool = False) -> bool:
    """Whether anything was fetched. A model that is already there needs neither the network nor a writable repository.

    `update` asks the source whether it has moved on, and `overwrite` pulls again even if it has not.
    """
    if not (overwrite or update) and _is_as_asked(source, destination):
        _remark_on_stored(source, destination)
        return False
    destination = destination.resolve()
    staging = Staging(destination)
    with _explained(source, destination), locked(destination):
        staging.recover()
        if not (overwrite or update) and _is_as_asked(source, destination):
            staging.clear()
            return False
        return _pull(source, staging, destination, overwrite)


def recover(destination: Path) -> None:
    """Brings back a model that an interrupted pull had set aside."""
    destination = destination.resolve()
    if not destination.exists() and (staging := Staging(destination)).folder.is_dir():
        with locked(destination):
            staging.recover()


def delete(repository: Path, name: str) -> None:
    """Takes what an unfinished pull has left, too. Of a link to a model elsewhere, only the link goes."""
    folder = repository / name
    if not (is_stored_name(name) and folder.parent.resolve().is_relative_to(repository.resolve())):
        raise SetupError(f"{name} is not inside the repository {repository}, so it is not deleted.")
    staging = Staging(folder)
    if name not in list_models(repository) and not staging.folder.is_dir():
        raise SetupError(f"{repository} holds no model {name}. --list_models shows what it holds.")
    with locked(folder):
        staging.recover()
        if name in list_models(repository):
            if not (folder.is_symlink() or _holds_model(folder) or _names_model(folder)):
                raise SetupError(f"{folder} has a {GRAPH_FILE} but no model that is served here, so it is not deleted.")
            folder.rename(staging.new_model())  # so that nobody sees half a model
        with suppress(FileNotFoundError):
            shutil.rmtree(staging.folder)
    with suppress(OSError):
        for parent in folder.parents[: len(Path(name).parts) - 1]:
            parent.rmdir()


def _weights(source: Source, folder: Path) -> Path:
    return folder / (source.gguf_filename or "")


def _is_there(source: Source, destination: Path) -> bool:
    if source.gguf_filename:
        return (destination / source.gguf_filename).is_file()
    return bool(language_graph(destination)) or any(destination.rglob("*.gguf"))


def _is_as_asked(source: Source, destination: Path) -> bool:
    if not _is_there(source, destination):
        return False
    record = read_provenance(_weights(source, destination))
    if source.folder and not (record and record.source == source.origin):
        raise SetupError(
            f"{destination} holds a model from {record.source if record else 'elsewhere'}.\n"
            "Store this one under another --model_name, or replace that one with --overwrite_models."
        )
    pinned = record.pinned if record else None
    return source.revision in (None, pinned or NEWEST)


def _remark_on_stored(source: Source, destination: Path) -> None:
    if source.export != ExportSettings():
        logger.info("%s is used as it was pulled before. --overwrite_models converts it anew.", source.name)
    if source.folder and source.folder.is_dir():
        record = read_provenance(_weights(source, destination))
        if record and (record.stamp or record.revision) != Folder(source.folder).stamp:
            logger.warning("%s has changed since it was converted. --update_model converts it anew.", source.folder)


def _pull(source: Source, staging: Staging, destination: Path, overwrite: bool) -> bool:
    stored = _weights(source, destination)
    record, is_there = read_provenance(stored), _is_there(source, destination)
    _refuse_to_replace(source, destination, may_replace=overwrite or is_there)
    asked, source = source, kept.as_before(source, record, destination)
    if not asked.revision and source.revision:
        logger.info("%s is pinned to %s. %s@%s lifts the pin.", source.name, source.revision, source.name, NEWEST)
    origin, pinned = open_origin(source), None if source.revision == NEWEST else source.revision
    stamp = origin.stamp if isinstance(origin, Folder) else None
    if is_there and not overwrite and record and _is_same(record, stored, source, origin):
        if (refreshed := replace(record, pinned=pinned, stamp=record.stamp and stamp)) != record:
            write_provenance(stored, refreshed)
        _remark_on_stored(asked, destination)
        return False
    if not (source.gguf_filename or origin.is_openvino):
        source = kept.converted_as_before(source, record, destination)
    logger.info("Pulling %s into %s", source.origin, destination)
    with _cleaned(staging):
        bench = Workbench(staging)
        made = assemble(source, origin, bench)
        files = kept.inventory(bench.model, "*.gguf" if source.gguf_filename else "*")
        write_provenance(_weights(source, bench.model), replace(made, pinned=pinned, files=files, stamp=stamp))
        flush(bench.model.rglob("*"))
        user_files = kept.UserFiles(destination, record, files, kept.is_same_source(source, record))
        if source.gguf_filename and any(destination.glob("*")):
            user_files.save_in_place(source.gguf_filename)
            staging.add_gguf(bench.model, files, source.gguf_filename)
        else:
            user_files.carry_to(bench.model)
            staging.install(bench.model)
    logger.info("Pulled %s", source.name)
    return True


def _is_same(record: Provenance, stored: Path, source: Source, origin: Origin) -> bool:
    if record.source != source.origin:
        return False
    if isinstance(origin, Folder) and record.stamp is None:
        # An older record knows only sizes and dates. But no copy can backdate the time at which a file was changed.
        return record.revision == origin.stamp and origin.last_change_ns <= record_path(stored).stat().st_mtime_ns
    return origin.revision is not None and record.revision == origin.revision


def _refuse_to_replace(source: Source, destination: Path, may_replace: bool) -> None:
    """A folder of the user's own never becomes a model's, which --delete_model would take whole."""
    if destination.exists() and not destination.is_dir():
        raise SetupError(f"{destination} is a file. Move it, or choose another --model_repository_path.")
    if not any(destination.glob("*")) or (source.gguf_filename and _is_there(source, destination)):
        return
    if not (_holds_model(destination) or (destination / GRAPH_FILE).exists()):
        if list_models(destination):
            raise SetupError(f"{destination} holds other models, so {source.origin} cannot take its place.")
        refuse_other_kinds(destination, {entry.name for entry in destination.iterdir()})
        raise SetupError(
            f"{destination} holds files that no pull wrote, and no model.\n"
            f"Move that folder, or choose another {'--model_name' if source.folder else '--model_repository_path'}."
        )
    if not (may_replace or source.gguf_filename):
        refuse_other_kinds(destination, {entry.name for entry in destination.iterdir()})
        raise SetupError(f"{destination} exists but has no {TEXT_GRAPH}. Add --overwrite_models to pull it again.")


def _holds_model(folder: Path) -> bool:
    """Whether it has weights, or the record of a pull."""
    return bool(language_graph(folder) or read_provenance(folder) or any(folder.glob("*.gguf*")))


def _names_model(folder: Path) -> bool:
    """Whether its graph leads to weights. Other programs write files called graph.pbtxt too."""
    try:
        return model_settings(folder.name, folder, read_graph(folder / GRAPH_FILE), None).path.exists()
    except (SetupError, OSError):
        return False


@contextmanager
def _cleaned(staging: Staging) -> Iterator[None]:
    """After a failure only downloaded weights stay, unless they filled the disk."""
    try:
        yield
    except BaseException as error:
        staging.recover()
        if (isinstance(error, OSError) and not isinstance(error, NoRoom)) or not staging.holds_weights():
            staging.clear()
        else:
            logger.info("The next pull goes on with the downloads in %s. That folder may be deleted.", staging.folder)
        raise
    staging.clear()


@contextmanager
def _explained(source: Source, destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise SetupError(
                f"No room for {source.name} in {destination.parent}: {error.strerror}.\n"
                "Free some space, or choose another --model_repository_path."
            ) from None
        raise SetupError(f"Cannot pull {source.origin} into {destination}: {error.strerror or error}.") from None
