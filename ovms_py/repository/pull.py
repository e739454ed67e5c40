"""Bringing a model from a hub into the repository, whole or not at all.

A pull works in a hidden folder beside its destination, under a lock, and ends with a rename.
"""

import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT, Kind
from ovms_py.provenance import Check, Provenance, write_provenance
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.stages import ExportSettings, export, optimum_arguments, require_exporter
from ovms_py.repository.graph import GRAPH_FILE, read_graph, write_graph
from ovms_py.repository.model_settings import default_graph
from ovms_py.repository.paths import stays_inside
from ovms_py.repository.recognition import (
    WEIGHTS,
    recognise,
    refuse_causal_reranker,
    refuse_other_architectures,
    refuse_other_kinds,
)

if TYPE_CHECKING:
    from ovms_py.repository.hub import Remote

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubModel:
    name: str
    kind: Kind | None = None
    gguf_filename: str | None = None
    export: ExportSettings = field(default_factory=ExportSettings)

    def __post_init__(self) -> None:
        parts = self.name.split("/")
        if len(parts) > 2 or not all(_is_hub_word(part) for part in parts):
            raise SetupError(f"{self.name!r} is not a hub name such as ORG/NAME. For a local folder, use --model_path.")
        if self.gguf_filename and not stays_inside(self.gguf_filename):
            raise SetupError(f"--gguf_filename {self.gguf_filename} must be a file inside {self.name}.")


def pull(source: HubModel, destination: Path, *, overwrite: bool = False) -> None:
    """A model that is already there needs neither the network nor a writable repository."""
    if not overwrite and _is_there(source, destination):
        if source.export != ExportSettings():
            logger.info("%s is used as it was pulled before. --overwrite_models converts it anew.", source.name)
        return
    destination = destination.resolve()
    staging = destination.with_name(f".{destination.name}.partial")
    try:
        with _locked(destination):
            _recover(staging, destination)
            if overwrite or not _is_there(source, destination):
                _pull(source, staging, destination, overwrite)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise SetupError(
                f"No room for {source.name} in {destination.parent}: {error.strerror}.\n"
                "Free some space, or choose another --model_repository_path."
            ) from None
        raise SetupError(f"Cannot pull {source.name} into {destination}: {error.strerror or error}.") from None


def _is_hub_word(word: str) -> bool:
    plain = word.replace("-", "").replace("_", "").replace(".", "")
    return plain.isascii() and plain.isalnum() and not word.startswith((".", "-"))


def _is_there(source: HubModel, destination: Path) -> bool:
    if source.gguf_filename:
        return (destination / source.gguf_filename).is_file()
    return (destination / WEIGHTS).is_file() or any(destination.rglob("*.gguf"))


@contextmanager
def _locked(destination: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout  # like the hub's client, too slow to import for a model that is there

    destination.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(destination.with_name(f".{destination.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another pull into %s", destination)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _recover(staging: Path, destination: Path) -> None:
    """Undoes what a pull left unfinished, but keeps its downloads."""
    if (staging / "replaced").exists() and not destination.exists():
        (staging / "replaced").rename(destination)
    for leftover in staging.glob("*"):
        if leftover.name != "download":
            shutil.rmtree(leftover, ignore_errors=True)


def _pull(source: HubModel, staging: Path, destination: Path, overwrite: bool) -> None:
    from ovms_py.repository.hub import Remote

    adding = not overwrite and any(destination.glob("*"))
    if adding and not source.gguf_filename:
        refuse_other_kinds(destination, {entry.name for entry in destination.iterdir()})
        raise SetupError(f"{destination} exists but has no {WEIGHTS}. Add --overwrite_models to replace it.")
    logger.info("Pulling %s into %s", source.name, destination)
    remote = Remote(source.name)
    staging.mkdir(exist_ok=True)
    try:
        # A name of its own, since the exporter of a killed pull may take a moment to notice and stop writing.
        model = Path(tempfile.mkdtemp(dir=staging)) / destination.name
        _assemble(source, remote, staging / "download", model)
        _flush(model)
        if adding:
            _add_files(model, destination, last=source.gguf_filename)
        else:
            if destination.exists():
                destination.rename(staging / "replaced")
            model.rename(destination)
    except BaseException as error:
        _recover(staging, destination)
        has_weights = any(path.suffix in (".safetensors", ".bin", ".gguf") for path in staging.rglob("*"))
        if isinstance(error, OSError) or not has_weights:  # a full disk needs the room more than the next pull does
            shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(staging, ignore_errors=True)
    logger.info("Pulled %s", source.name)


def _assemble(source: HubModel, remote: "Remote", downloads: Path, model: Path) -> None:
    kind = source.kind
    checks: list[Check] = []
    if source.gguf_filename:
        kind, kept = TEXT, remote.gguf_parts(source.gguf_filename)
        remote.download(kept, downloads)
    elif remote.is_openvino:
        if source.export.weight_format or source.export.extra_arguments:
            logger.warning("%s is already in OpenVINO's format, so its weights are taken as they are.", source.name)
        kept = remote.descriptions() + remote.openvino_weights()
        remote.download(kept, downloads)
    else:
        kind, checks = _convert(source, remote, downloads, model)
        # The export leaves out licences, and the files in which sentence-transformers describes its pooling.
        wanted = ("LICENSE", "NOTICE", "1_Pooling/", "modules.json", "sentence_bert_config.json")
        kept = [name for name in remote.descriptions() if name.startswith(wanted)]
    for name in kept:
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (downloads / name).replace(model / name)
    _settle_graph(source, model, kind)
    write_provenance(model / (source.gguf_filename or ""), Provenance(source.name, remote.revision, checks))


def _convert(source: HubModel, remote: "Remote", downloads: Path, model: Path) -> tuple[Kind, list[Check]]:
    refuse_other_kinds(source.name, set(remote.sizes))
    weights = remote.pytorch_weights()
    remote.download(remote.descriptions(), downloads)
    if source.kind is None:
        refuse_other_architectures(source.name, downloads)
    kind = source.kind or recognise(downloads, source.name.rpartition("/")[2])
    if kind == RERANK:
        refuse_causal_reranker(source.name, downloads)
    arguments = optimum_arguments(kind, source.export)
    require_exporter(source.name)
    if kind == EMBEDDINGS and any("_Dense/" in name for name in remote.sizes):
        logger.warning("%s ends in a Dense layer, which is not converted: its vectors will differ.", source.name)
    remote.download(weights + (remote.code() if source.export.trust_remote_code else []), downloads)
    return kind, export(source.name, Conversion(kind, downloads, model, arguments))


def _settle_graph(source: HubModel, model: Path, kind: Kind | None) -> None:
    path = model / GRAPH_FILE
    if path.exists():
        try:
            _vet_graph(path, source.export.trust_remote_code)
            if kind in (None, read_graph(path).kind):
                return
        except SetupError as error:
            logger.warning("The graph that came with %s is set aside as %s.orig: %s", source.name, GRAPH_FILE, error)
        path.replace(model / f"{GRAPH_FILE}.orig")
    graph = default_graph(model, kind, source.gguf_filename)
    write_graph(path, graph.kind, graph.options)


def _vet_graph(path: Path, trusted: bool) -> None:
    """A stranger's graph may tune its model, but not point at this machine's files or load a library."""
    options = read_graph(path).options
    for key in ("models_path", "draft_models_path"):
        if not stays_inside(options.get(key, "")):
            raise SetupError(f"its {key} leads out of the model's folder.")
    properties = str(options.get("plugin_config")).upper()
    if not trusted and any(word in properties for word in ("EXTENSION", "_DIR", "_PATH")):
        raise SetupError("its plugin_config names files or code on this machine, which needs --trust_remote_code.")


def _flush(model: Path) -> None:
    """After a power cut, the rename must not have reached the disk before the files did."""
    for path in filter(Path.is_file, model.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _add_files(model: Path, destination: Path, last: str | None) -> None:
    """Puts one more GGUF model beside others. The file whose presence means "complete" goes last."""
    names = [path.relative_to(model).as_posix() for path in model.rglob("*.gguf*")]
    for name in sorted(names, key=lambda name: name == last):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).replace(destination / name)
