"""Pulling, updating and deleting a model, each whole or not at all.

    source = sources.find_source("ORG/NAME", repository)
    pull(source, repository / source.name)

These calls block, report to `progress`, and raise SetupError. They know nothing of the command line, and take a lock on
the model's folder, so any thread or process may make them. A pull has four steps:

1. `sources` or `hub` lists the source's files.
2. `build` fetches them, converts them if need be, and leaves the new model in the `staging` folder.
3. `user_files` links into it whatever the user added to the old model's folder, or changed there.
4. `staging` renames it into place. If that fails, the next pull skips step 2.
"""

import errno
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.model_files.filesystem import is_in_use, locked, remove_tree
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import PYTORCH_WEIGHTS, TEXT_GRAPH, hub_cache_entry, language_graph, stored_ggufs
from ovms_py.model_files.provenance import Provenance, Quantisation, read_provenance, record_path, write_provenance
from ovms_py.progress import Phase, Progress, report
from ovms_py.repository.config.catalog import list_models
from ovms_py.repository.config.graph import GRAPH_FILE, read_graph, write_graph
from ovms_py.repository.config.model_settings import model_settings
from ovms_py.repository.export.conversion import NPU_FORMATS, WEIGHT_FORMATS, ExportSettings
from ovms_py.repository.paths import locate
from ovms_py.repository.pull.build import build_model, convert_gguf, list_files
from ovms_py.repository.pull.resources import NoRoom
from ovms_py.repository.pull.sources import (
    NEWEST,
    FolderFiles,
    Source,
    SourceFiles,
    is_stored_name,
    stored_gguf,
)
from ovms_py.repository.pull.staging import Staging
from ovms_py.repository.pull.user_files import UserFiles, digests_of, is_link, readable_graph
from ovms_py.repository.recognition import refuse_other_kinds
from ovms_py.repository.versions import numbered_versions, refuse_to_write
from ovms_py.settings import is_npu

logger = logging.getLogger(__name__)

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def pull(source: Source, destination: Path, *, overwrite: bool = False, update: bool = False) -> bool:
    """Returns whether anything was fetched.

    A model that is already there needs neither the network nor a writable repository. `update` asks the source for a
    newer revision, and `overwrite` pulls again even if there is none.
    """
    source = replace(source, gguf_filename=stored_gguf(source, destination))
    if not (overwrite or update) and is_already_pulled(source, destination):
        _log_what_is_reused(source, destination)
        return False
    refuse_to_write(destination)
    destination = destination.resolve()
    staging = Staging(destination)
    with _disk_errors(source, destination), locked(destination):
        staging.recover()
        if not (overwrite or update) and is_already_pulled(source, destination):
            staging.clear()
            return False
        return _pull(source, staging, destination, overwrite)


def recover(destination: Path) -> None:
    """Brings back a model that an interrupted pull had set aside."""
    destination = destination.resolve()
    if not destination.exists() and (staging := Staging(destination)).folder.is_dir():
        with locked(destination):
            staging.recover()


def delete(
    repository: Path, name: str, only: Sequence[str] | None = None, check: Callable[[], None] | None = None
) -> None:
    """Also deletes what an unfinished pull has left. Of a link to a model elsewhere, only the link goes.

    `only` names the GGUF files to delete, and other weights then stay. `check` runs under the lock, and may refuse.
    """
    folder = repository / name
    if not (is_stored_name(name) and folder.parent.resolve().is_relative_to(repository.resolve())):
        raise SetupError(f"{name} is not inside the repository {repository}, so it is not deleted.")
    if hub_cache_entry(folder) and not folder.is_symlink():
        raise SetupError(f"{folder} is in the cache of the Hugging Face hub. Delete it with `hf cache rm`.")
    staging = Staging(folder)
    if name not in list_models(repository) and not staging.folder.is_dir():
        raise SetupError(f"{repository} holds no model {name}. --list_models shows what it holds.")
    with _file_errors(f"delete {folder}"), locked(folder):
        staging.recover()
        if check:
            check()
        if only is not None and (not only or _has_other_weights(folder, only)):
            if only and is_link(folder):
                raise SetupError(f"{folder} is a link, so nothing in it is deleted. Delete {only[0]} where it lies.")
            _delete_ggufs(staging, folder, only)
        elif name in list_models(repository):
            holds_model = _holds_model(folder) or numbered_versions(folder) or _graph_leads_to_weights(folder)
            if not (folder.is_symlink() or holds_model):
                raise SetupError(f"{folder} has a {GRAPH_FILE} but no model that is served here, so it is not deleted.")
            staging.delete_destination()
        remove_tree(staging.folder)
    with suppress(OSError):
        for parent in folder.parents[: len(Path(name).parts) - 1]:
            parent.rmdir()


def _has_other_weights(folder: Path, ggufs: Sequence[str]) -> bool:
    """Also in PyTorch's format: a GGUF file may lie beside the fine-tune that it was made from."""
    has_pytorch = any(any(folder.glob(pattern)) for pattern in PYTORCH_WEIGHTS)
    return bool(has_pytorch or language_graph(folder) or set(stored_ggufs(folder)) - set(ggufs))


def _delete_ggufs(staging: Staging, folder: Path, files: Sequence[str]) -> None:
    """A graph that named one of them goes on to serve other weights, with the same settings, if there are any."""
    from ovms_py.engine.genai.gguf.store import discard_conversion  # OpenVINO is slow to import

    for file in files:
        staging.delete_gguf(file)
        discard_conversion(folder / file)
        if (graph := readable_graph(folder)) and locate(graph.options["models_path"], folder) == locate(file, folder):
            if others := ["./"] if language_graph(folder) else stored_ggufs(folder):
                write_graph(folder / GRAPH_FILE, graph.kind, {"models_path": others[0]})
            else:
                (folder / GRAPH_FILE).unlink()


def _weights(source: Source, folder: Path) -> Path:
    return folder / (source.gguf_filename or "")


def _is_there(source: Source, destination: Path) -> bool:
    if source.gguf_filename:
        return (destination / source.gguf_filename).is_file()
    return not source.gguf_tag and (bool(language_graph(destination)) or any(destination.rglob("*.gguf")))


def is_already_pulled(source: Source, destination: Path) -> bool:
    if not _is_there(source, destination):
        return False
    record = read_provenance(_weights(source, destination))
    if source.folder and not (record and record.source == source.location):
        raise SetupError(
            f"{destination} holds a model from {record.source if record else 'elsewhere'}.\n"
            "Store this one under another --model_name, or replace that one with --overwrite_models."
        )
    pinned = record.pinned if record else None
    return source.revision in (None, pinned or NEWEST)


def _log_what_is_reused(source: Source, destination: Path) -> None:
    if replace(source.export, model_type=None) != ExportSettings():
        logger.info("%s is used as it was pulled before. --overwrite_models converts it anew.", source.name)
    if source.folder and source.folder.is_dir():
        record = read_provenance(_weights(source, destination))
        if record and (record.stamp or record.revision) != FolderFiles(source.folder).stamp:
            logger.warning("%s has changed since it was converted. --update_model converts it anew.", source.folder)


def _pull(source: Source, staging: Staging, destination: Path, overwrite: bool) -> bool:
    if source.gguf_tag and not source.gguf_filename:
        source = replace(source, gguf_filename=list_files(source).pick_gguf(source.gguf_tag))
    stored = _weights(source, destination)
    record, is_there = read_provenance(stored), _is_there(source, destination)
    _refuse_to_replace(source, destination, may_replace=overwrite or is_there)
    asked, source = source, _inherit_pin_and_task(source, record, destination)
    if not asked.revision and source.revision:
        logger.info("%s is pinned to %s. %s@%s lifts the pin.", source.name, source.revision, source.name, NEWEST)
    report(Progress(Phase.PREPARE, "listing the model's files"))
    files, pinned = list_files(source), None if source.revision == NEWEST else source.revision
    if not source.gguf_filename and (usual := files.pick_gguf(None)):
        logger.info("%s has only GGUF files, of which %s is taken. NAME:TAG picks another.", source.location, usual)
        return _pull(replace(asked, gguf_filename=usual), staging, destination, overwrite)
    stamp = files.stamp if isinstance(files, FolderFiles) else None
    if is_there and not overwrite and record and _is_up_to_date(record, stored, source, files):
        if (refreshed := replace(record, pinned=pinned, stamp=record.stamp and stamp)) != record:
            write_provenance(stored, refreshed)
        _log_what_is_reused(asked, destination)
        return False
    if not (source.gguf_filename or files.is_openvino):
        source = _inherit_quantisation(_inherit_vocoder(source, record), record, destination)
    logger.info("Pulling %s into %s", source.location, destination)
    with _cleaning_up(staging):
        recipe, weights = _recipe(source, files), _weights(source, staging.model)
        if staging.resume(recipe) and (made := read_provenance(weights)):
            logger.info("An earlier pull finished this model, so it only has to be installed.")
        else:
            made = build_model(source, files, staging)
            report(Progress(Phase.INSTALL, "storing the model"))
            digests = digests_of(staging.model, "*.gguf" if source.gguf_filename else "*")
            write_provenance(weights, made := replace(made, pinned=pinned, files=digests, stamp=stamp))
            staging.finish(recipe)
        fresh = made.files or {}
        user_files = UserFiles(destination, record, fresh, _is_same_source(source, record))
        if source.gguf_filename and any(destination.glob("*")):
            user_files.save_in_place(source.gguf_filename)
            staging.install_gguf(fresh, source.gguf_filename)
        else:
            staging.install(user_files.carry_to)
    if source.gguf_filename:
        convert_gguf(stored)
    logger.info("Pulled %s", source.name)
    return True


def _recipe(source: Source, files: SourceFiles) -> str | None:
    """All that decides a new model's files. None if the source does not tell its revision."""
    return files.revision and ascii((replace(source, kind=None), source.kind and source.kind.name, files.revision))


def _is_same_source(source: Source, record: Provenance | None) -> bool:
    """A folder with no record is taken to hold the hub's model of its name."""
    return record.source == source.location if record else source.folder is None


def _is_up_to_date(record: Provenance, stored: Path, source: Source, files: SourceFiles) -> bool:
    if record.source != source.location:
        return False
    if isinstance(files, FolderFiles) and record.stamp is None:
        # An older record knows only sizes and dates. A copy can keep those, but not a file's ctime.
        return record.revision == files.stamp and files.last_change_ns <= record_path(stored).stat().st_mtime_ns
    return files.revision is not None and record.revision == files.revision


def _inherit_pin_and_task(source: Source, record: Provenance | None, folder: Path) -> Source:
    """From the stored model, unless they were asked for anew."""
    is_same = _is_same_source(source, record)
    if record and is_same:
        source = replace(source, revision=source.revision or record.pinned)
    if source.kind is None and (is_same or (record and record.checks)) and (graph := readable_graph(folder)):
        source = replace(source, kind=graph.kind)
    return source


def _inherit_vocoder(source: Source, record: Provenance | None) -> Source:
    if source.export.vocoder or not (record and _is_same_source(source, record)):
        return source
    return replace(source, export=replace(source.export, vocoder=record.vocoder))


def _inherit_quantisation(source: Source, record: Provenance | None, folder: Path) -> Source:
    """From the stored conversion, unless one was asked for anew. --trust_remote_code is never inherited."""
    export = source.export
    if export.weight_format or export.extra_arguments or export.for_npu or (record and not record.checks):
        return source
    before = (record and record.quantisation) or _quantisation_of_weights(folder)
    extra = [each for each in before.extra_arguments if not each.startswith("--tr")]  # optimum takes abbreviations
    export = replace(export, weight_format=before.weight_format, extra_arguments=extra)
    return replace(source, export=replace(export, for_npu=before.for_npu))


def _quantisation_of_weights(folder: Path) -> Quantisation:
    """For a model that OVMS or an early release converted, which has no record of its flags."""
    precision, graph = ModelFolder(folder).summary.precision, readable_graph(folder)
    weight_format = precision if precision in WEIGHT_FORMATS and precision != "int8" else None  # int8 is the default
    for_npu = graph is not None and is_npu(graph.options.get("device")) and precision in NPU_FORMATS
    return Quantisation(weight_format, [], for_npu)


def _refuse_to_replace(source: Source, destination: Path, may_replace: bool) -> None:
    """Never pulls into a folder of the user's own files, since --delete_model would then delete them too."""
    if destination.exists() and not destination.is_dir():
        raise SetupError(f"{destination} is a file. Move it, or choose another --model_repository_path.")
    if not any(destination.glob("*")) or (source.gguf_filename and _is_there(source, destination)):
        return
    if not (_holds_model(destination) or (destination / GRAPH_FILE).exists()):
        if list_models(destination):
            raise SetupError(f"{destination} holds other models, so {source.location} cannot take its place.")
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


def _graph_leads_to_weights(folder: Path) -> bool:
    """Other programs, such as TensorFlow, write files called graph.pbtxt too."""
    try:
        return model_settings(folder.name, folder, read_graph(folder / GRAPH_FILE), None).path.exists()
    except (SetupError, OSError):
        return False


@contextmanager
def _cleaning_up(staging: Staging) -> Iterator[None]:
    """After a failure a finished model stays, and so do downloaded weights, unless they filled the disk."""
    try:
        yield
    except BaseException as error:
        staging.recover()
        filled_disk = isinstance(error, OSError) and error.errno in _DISK_FULL and not isinstance(error, NoRoom)
        if staging.finished_models():
            logger.info("The new model is kept in %s. The same command installs it from there.", staging.folder)
        elif filled_disk or not staging.holds_weights():
            staging.clear()
        else:
            logger.info("The next pull goes on with the downloads in %s. That folder may be deleted.", staging.folder)
        raise
    staging.clear()


@contextmanager
def _disk_errors(source: Source, destination: Path) -> Iterator[None]:
    with _file_errors(f"pull {source.location} into {destination}"):
        try:
            yield
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            raise SetupError(
                f"No room for {source.name} in {destination.parent}: {error.strerror}.\n"
                "Free some space, or choose another --model_repository_path."
            ) from None


@contextmanager
def _file_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "\nIf a program has those files open, close it and run this command again." if is_in_use(error) else ""
        raise SetupError(f"Cannot {action}: {error.strerror or error}.{advice}") from None
