"""The one model that --model_path or --source_model names, with the flags that describe it."""

import dataclasses
import logging
import os
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from io_processing import formats
from ovms_py.cli import translate
from ovms_py.errors import SetupError
from ovms_py.kinds import KINDS, TEXT
from ovms_py.repository.graph import GRAPH_FILE, Graph, read_graph, write_graph
from ovms_py.repository.model_settings import default_graph, model_settings
from ovms_py.repository.pull import HubModel, pull
from ovms_py.repository.recognition import WEIGHTS, NotServed, refuse_other_pipelines
from ovms_py.settings import Catalog, ModelSettings

logger = logging.getLogger(__name__)


def settings(given: Namespace) -> ModelSettings:
    return _settings(given, *_obtain(given), logger.warning)


def catalog_reader(given: Namespace) -> Callable[[], Catalog]:
    """Pulls once, and reads the folder at every call: another model in its place has its own graph and pooling."""
    read = partial(_settings, given, *_obtain(given), cache(logger.warning))
    name = read().name

    def catalog() -> Catalog:
        try:
            return Catalog([read()])
        except (SetupError, OSError) as error:
            return Catalog((), {name: str(error)})

    return catalog


def _settings(given: Namespace, folder: Path, weights: str | None, warn: Callable[[str], None]) -> ModelSettings:
    """As in OVMS, the settings come from the graph or from the flags, never from a mix. Nothing is stored."""
    stored = _stored_graph(folder)
    same_weights = stored and weights in (None, stored.options["models_path"].removeprefix("./"))
    if stored and same_weights and not translate.among(given, *translate.MODEL_FLAGS):
        graph = stored
        for warning in graph.warnings:
            warn(warning)
    else:
        graph = _fresh_graph(given, folder, weights, stored)
        graph = Graph(graph.kind, {**graph.options, **translate.graph_options(given, graph.kind, warn)})
        if stored and (unused := [key for key in stored.options if key not in graph.options]):
            warn(f"The flags replace {folder / GRAPH_FILE}, so its {', '.join(unused)} will not apply.")
    name = given.model_name or given.source_model or (Path(weights).stem if weights else folder.name)
    model = model_settings(name, folder, graph, translate.cache_dir(given))
    return dataclasses.replace(model, chat_template=given.chat_template and given.chat_template.absolute())


def store(given: Namespace) -> Path:
    """Sets the flags in the model's graph, and keeps what else it says."""
    if given.chat_template:
        raise SetupError("A graph cannot name a template. Save yours as chat_template.jinja in the model's folder.")
    folder, weights = _obtain(given)
    stored = _stored_graph(folder)
    graph = _fresh_graph(given, folder, weights, stored)
    options = dict(translate.graph_options(given, graph.kind, logger.warning))
    options |= {flag: name for flag, name in _parser_names(given).items() if flag in options}
    kept = stored.options if stored and stored.kind == graph.kind else {}
    if not kept:
        options = {**graph.options, **options}
    elif weights:
        options["models_path"] = weights
    options.pop("plugin_config", None)
    properties = translate.plugin_config(given, kept)
    if given.cache_dir:
        properties = properties | {"CACHE_DIR": given.cache_dir.absolute().as_posix()}
    if properties != kept.get("plugin_config", {}):
        options["plugin_config"] = properties
    model_settings(folder.name, folder, Graph(graph.kind, {**kept, **options}), None)  # refuses what cannot be served
    if options:
        write_graph(folder / GRAPH_FILE, graph.kind, options)
    if kept and weights not in (None, before := kept["models_path"].removeprefix("./")):
        logger.warning("%s now serves %s, in place of %s.", folder / GRAPH_FILE, weights, before or WEIGHTS)
    return folder / GRAPH_FILE


def _obtain(given: Namespace) -> tuple[Path, str | None]:
    """The model's folder, pulled if need be, and its GGUF file if the flags name one."""
    _check(given)
    export, overwrite = translate.export_settings(given), bool(given.overwrite_models)
    draft = given.draft_source_model and HubModel(given.draft_source_model, TEXT, export=export)
    if given.source_model:
        source = HubModel(given.source_model, KINDS.get(given.task), given.gguf_filename, export)
        folder, weights = translate.repository(given) / source.name, source.gguf_filename
        pull(source, folder, overwrite=overwrite)
    else:
        if not draft and (flags := translate.among(given, *translate.PULL_FLAGS)):
            logger.warning("Ignoring %s: nothing is pulled for --model_path.", flags)
        folder, weights = Path(os.path.normpath(given.model_path.absolute())), None
        if not folder.exists():
            raise SetupError(
                f"--model_path {given.model_path} does not exist. For a model on the hub, use --source_model."
            )
        if folder.is_file():
            if folder.suffix != ".gguf":
                raise SetupError(f"--model_path takes a folder or a GGUF file. Did you mean {given.model_path.parent}?")
            folder, weights = folder.parent, folder.name
    if draft:
        pull(draft, folder / translate.draft_folder(given), overwrite=overwrite)
    return folder, weights


def _check(given: Namespace) -> None:
    """Finds what it can before a pull, which may take an hour."""
    if given.model_path and given.source_model:
        raise SetupError("Give either --model_path or --source_model, not both.")
    if given.task not in (None, *KINDS):
        raise NotServed(f"--task {given.task} is not supported")
    refuse_other_pipelines(given.pipeline_type)
    if given.chat_template and not given.chat_template.is_file():
        raise SetupError(f"--chat_template {given.chat_template} is not a file.")
    translate.plugin_config(given)
    _parser_names(given)


def _parser_names(given: Namespace) -> dict[str, str]:
    """The built-in parsers that the flags choose, by their main names: OVMS knows no aliases."""
    names = {}
    for flag, find, built_in in (
        ("tool_parser", formats.find_family, formats.FAMILIES),
        ("reasoning_parser", formats.find_reasoning, formats.REASONING_FORMATS),
    ):
        if getattr(given, flag) not in (None, "none"):
            try:
                chosen = find(getattr(given, flag))
            except ValueError as error:
                raise SetupError(f"--{flag}: {error}, none.") from None
            if chosen in built_in.values():
                names[flag] = chosen.name
    return names


def _stored_graph(folder: Path) -> Graph | None:
    return read_graph(folder / GRAPH_FILE) if (folder / GRAPH_FILE).exists() else None


def _fresh_graph(given: Namespace, folder: Path, weights: str | None, stored: Graph | None) -> Graph:
    """Takes from a stored graph only what the model is for and where its weights are."""
    if weights:
        return default_graph(folder, KINDS.get(given.task) or TEXT, weights)
    if stored:
        return default_graph(folder, KINDS.get(given.task) or stored.kind, stored.options["models_path"])
    return default_graph(folder, KINDS.get(given.task))
