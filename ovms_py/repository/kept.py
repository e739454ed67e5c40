"""What a model that is pulled again keeps of the one that it replaces."""

import hashlib
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.provenance import Provenance, Quantisation
from ovms_py.repository.graph import GRAPH_FILE, Graph, read_graph, write_graph
from ovms_py.repository.paths import locate
from ovms_py.repository.source import Source
from ovms_py.stored import describe

logger = logging.getLogger(__name__)

_SETTINGS = (GRAPH_FILE, "chat_template.jinja", "generation_config.json")


def as_before(source: Source, record: Provenance | None, folder: Path) -> Source:
    """Fills in what was not asked for anew: the pin, the task and the precision. Trust in code is not inherited."""
    if record is None:
        return source
    if record.source == source.origin:
        source = replace(source, revision=source.revision or record.pinned)
    if record.checks and source.kind is None and (graph := _graph(folder)):
        source = replace(source, kind=graph.kind)
    export = source.export
    if record.checks and not (export.weight_format or export.extra_arguments or export.for_npu):
        before = record.quantisation or _as_stored(folder)
        export = replace(export, weight_format=before.weight_format, extra_arguments=before.extra_arguments)
        source = replace(source, export=replace(export, for_npu=before.for_npu))
    return source


def inventory(model: Path) -> dict[str, str | None]:
    """It tells later which files the user has added, and which settings the user has changed."""
    return {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() if path.name in _SETTINGS else None
        for path in sorted(model.glob("[!.]*"))
    }


def carry_settings(old: Path, record: Provenance | None, new: Path) -> None:
    as_pulled, fresh = record.files if record else None, inventory(new)
    for name, digest in inventory(old).items():
        if digest is None:
            if as_pulled is not None and name not in as_pulled and name not in fresh:
                _carry(old / name, new / name)
        elif digest not in (fresh.get(name), (as_pulled or {}).get(name)):
            _carry_setting(name, old, new, is_users=as_pulled is not None)


def _carry_setting(name: str, old: Path, new: Path, is_users: bool) -> None:
    """Without an inventory, a template that differs may as well be the publisher's older one."""
    if name != GRAPH_FILE and is_users:
        shutil.copyfile(old / name, new / name)
    elif not (name == GRAPH_FILE and _carry_graph(old, new)):
        shutil.copyfile(old / name, new / f"{name}.previous")
        logger.warning("%s is replaced. The old one is kept as %s.previous.", name, name)
        return
    logger.info("Keeping the settings in %s. Delete it first to get the source's.", name)


def _carry_graph(old: Path, new: Path) -> bool:
    before, fresh = _graph(old), read_graph(new / GRAPH_FILE)
    if before is None or before.kind != fresh.kind:
        return False
    shutil.copyfile(old / GRAPH_FILE, new / GRAPH_FILE)
    if locate(before.options["models_path"], old) != locate(fresh.options["models_path"], old):
        write_graph(new / GRAPH_FILE, fresh.kind, {"models_path": fresh.options["models_path"]})
    draft = locate(before.options.get("draft_models_path", ""), old)
    if old in draft.parents and draft.is_dir():
        _carry(draft, new / draft.relative_to(old))
    return True


def _carry(original: Path, copy: Path) -> None:
    """The old model stays whole until the new one is in its place."""
    if os.path.lexists(copy):
        return
    if original.is_symlink():
        copy.symlink_to(original.readlink())
    elif original.is_dir():
        shutil.copytree(original, copy, symlinks=True, copy_function=_link_or_copy)
    else:
        _link_or_copy(original, copy)


def _link_or_copy(original: str | Path, copy: str | Path) -> None:
    try:
        os.link(original, copy)
    except OSError:
        shutil.copyfile(original, copy)


def _graph(folder: Path) -> Graph | None:
    try:
        return read_graph(folder / GRAPH_FILE)
    except SetupError:
        return None


def _as_stored(folder: Path) -> Quantisation:
    """For a record that does not say how its model was converted."""
    precision, graph = describe(folder).precision, _graph(folder)
    weight_format = precision if precision in ("int4", "nf4", "mxfp4", "cb4", "fp16", "fp32") else None
    return Quantisation(weight_format, [], graph is not None and graph.options.get("device") == "NPU")
