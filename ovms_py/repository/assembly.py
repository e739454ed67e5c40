"""Making a model's folder from what its origin has: a GGUF file, a ready export, or PyTorch weights."""

import logging
from dataclasses import replace
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, TEXT, Kind
from ovms_py.model_files.provenance import Provenance, Quantisation
from ovms_py.repository.graph import GRAPH_FILE, read_graph, write_graph
from ovms_py.repository.model_settings import default_graph
from ovms_py.repository.needs import Needs, check_fit
from ovms_py.repository.origin import Origin
from ovms_py.repository.paths import stays_inside
from ovms_py.repository.recognition import recognise, refuse_other_kinds, refuse_unreadable_gguf
from ovms_py.repository.source import Source
from ovms_py.repository.workbench import Files, Workbench

logger = logging.getLogger(__name__)


def assemble(source: Source, origin: Origin, bench: Workbench) -> Provenance:
    kind, files, export = source.kind, bench.take(origin), source.export
    record = Provenance(source.origin, origin.revision)
    if source.gguf_filename:
        kind, parts = TEXT, origin.gguf_parts(source.gguf_filename)
        refuse_unreadable_gguf(f"{parts[0]} of {origin.name}", parts, origin.start_of)
        _take(source, files, parts, bench.model)
    elif origin.is_openvino:
        refuse_other_kinds(origin.name, set(origin.sizes))
        if export.weight_format or export.extra_arguments:
            logger.warning("%s is already in OpenVINO's format, so its weights are taken as they are.", source.name)
        files.fetch(names := origin.descriptions())
        if (kind or recognise(files.folder, source.name.rpartition("/")[2])) == EMBEDDINGS:
            names += [name for name in files.fetch_modules() if name not in names]
        _take(source, files, names + origin.openvino_weights(), bench.model)
    else:
        from ovms_py.repository.converting import convert

        converted = convert(source, files, bench)
        kind, asked = converted.kind, Quantisation(export.weight_format, list(export.extra_arguments), export.for_npu)
        record = replace(record, checks=converted.checks, base=converted.base, quantisation=asked)
    _settle_graph(source, bench.model, kind)
    return record


def _take(source: Source, files: Files, names: list[str], model: Path) -> None:
    check_fit(source.name, Needs(files.origin.room_for(names, files.folder), files.origin.size_of(names)), model.parent)
    files.fetch(names)
    files.move(names, model)


def _settle_graph(source: Source, model: Path, kind: Kind | None) -> None:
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
