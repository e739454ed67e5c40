"""Bringing a model into the repository, updating it and deleting it, each whole or not at all."""

import errno
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.provenance import Provenance, read_provenance, write_provenance
from ovms_py.repository import kept
from ovms_py.repository.assembly import assemble
from ovms_py.repository.catalog import list_models
from ovms_py.repository.export.stages import ExportSettings
from ovms_py.repository.graph import GRAPH_FILE
from ovms_py.repository.needs import NoRoom
from ovms_py.repository.origin import Folder, Origin
from ovms_py.repository.recognition import refuse_other_kinds
from ovms_py.repository.source import NEWEST, Source, is_stored_name
from ovms_py.repository.staging import Staging, locked
from ovms_py.repository.workbench import Workbench, open_origin
from ovms_py.weights import TEXT_GRAPH, language_graph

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
        if record and record.revision != Folder(source.folder).revision:
            logger.warning("%s has changed since it was converted. --overwrite_models converts it anew.", source.folder)


def _pull(source: Source, staging: Staging, destination: Path, overwrite: bool) -> bool:
    stored = _weights(source, destination)
    record, is_there = read_provenance(stored), _is_there(source, destination)
    _refuse_to_replace(source, destination, may_replace=overwrite or is_there)
    asked, source = source, kept.as_before(source, record, destination)
    if not asked.revision and source.revision:
        logger.info("%s is pinned to %s. %s@%s lifts the pin.", source.name, source.revision, source.name, NEWEST)
    origin, pinned = open_origin(source), None if source.revision == NEWEST else source.revision
    if is_there and not overwrite and record and _is_same(record, source, origin):
        if pinned != record.pinned:
            write_provenance(stored, replace(record, pinned=pinned))
        _remark_on_stored(asked, destination)
        return False
    logger.info("Pulling %s into %s", source.origin, destination)
    with _cleaned(staging):
        bench = Workbench(staging)
        made = replace(assemble(source, origin, bench), pinned=pinned)
        if not source.gguf_filename:
            made = replace(made, files=kept.inventory(bench.model))
        write_provenance(_weights(source, bench.model), made)
        if source.gguf_filename and any(destination.glob("*")):
            staging.add_gguf(bench.model, source.gguf_filename)
        else:
            kept.carry_settings(destination, record, bench.model)
            staging.install(bench.model)
    logger.info("Pulled %s", source.name)
    return True


def _is_same(record: Provenance, source: Source, origin: Origin) -> bool:
    return origin.revision is not None and (record.source, record.revision) == (source.origin, origin.revision)


def _refuse_to_replace(source: Source, destination: Path, may_replace: bool) -> None:
    if source.gguf_filename or not any(destination.glob("*")):
        return
    if not (language_graph(destination) or (destination / GRAPH_FILE).exists()) and list_models(destination):
        raise SetupError(f"{destination} holds other models, so {source.origin} cannot take its place.")
    if not may_replace:
        refuse_other_kinds(destination, {entry.name for entry in destination.iterdir()})
        raise SetupError(f"{destination} exists but has no {TEXT_GRAPH}. Add --overwrite_models to replace it.")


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
            logger.info("The next pull goes on with the downloads in %s. --delete_model frees them.", staging.folder)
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
