"""The one model that --model_path or --source_model names, with the flags that describe it."""

import dataclasses
import logging
import os
import shutil
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from io_processing import formats
from ovms_py.cli import translate
from ovms_py.cli.progress_line import showing_pulls
from ovms_py.cli.terminal import command_line
from ovms_py.errors import SetupError
from ovms_py.kinds import KINDS, TEXT, describes_eagle3
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import TEXT_GRAPH, is_gguf
from ovms_py.repository.config.catalog import stored_names
from ovms_py.repository.config.graph import GRAPH_FILE, Graph, applies, stored_graph, write_graph
from ovms_py.repository.config.model_settings import default_graph, graph_folder, model_settings
from ovms_py.repository.paths import backup_path
from ovms_py.repository.pull import pull
from ovms_py.repository.pull.sources import Source, find_source, stored_gguf
from ovms_py.repository.recognition import NotServed, refuse_other_pipelines
from ovms_py.repository.versions import model_name, refuse_to_write
from ovms_py.settings import Catalog, ModelSettings
from ovms_py.user_cache import user_models

logger = logging.getLogger(__name__)

_EAGLE3 = "draft_eagle3_mode"


@dataclasses.dataclass(frozen=True)
class LocalModel:
    """Where the model is, after any pull."""

    name: str
    folder: Path
    weights: str | None  # its GGUF file, if the flags name one
    draft: str | None  # the folder of its draft model, inside its own
    fetched: bool  # by this command


def source(given: Namespace) -> Source:
    found = find_source(given.source_model, translate.repository(given), given.model_name)
    gguf, export = given.gguf_filename or found.gguf_filename, translate.export_settings(given)
    return dataclasses.replace(found, kind=KINDS.get(given.task), gguf_filename=gguf, export=export)


def settings(given: Namespace) -> ModelSettings:
    return _settings(given, _pull_if_needed(given), logger.warning)


def catalog_reader(given: Namespace) -> Callable[[], Catalog]:
    """Pulls once, and reads the folder at every call: another model in its place has its own graph and pooling."""
    read = partial(_settings, given, _pull_if_needed(given), cache(logger.warning))
    name = read().name

    def catalog() -> Catalog:
        try:
            return Catalog([read()])
        except (SetupError, OSError) as error:
            return Catalog((), {name: str(error)})

    return catalog


def _settings(given: Namespace, local: LocalModel, warn: Callable[[str], None]) -> ModelSettings:
    """The stored graph with the flags on top. The file is not changed."""
    local = _at_its_graph(given, local)
    stored = stored_graph(local.folder)
    if stored and given.model_path and local.weights not in (None, _weights_of(stored)):
        stored = None  # any GGUF files may share a folder, and this graph describes another one
    for warning in stored.warnings if stored else ():
        warn(warning)
    graph = _with_flags(given, local, stored, warn)
    name, policy = given.model_name or local.name, given.model_version_policy
    model = model_settings(name, local.folder, graph, translate.cache_dir(given), policy)
    return dataclasses.replace(model, chat_template=given.chat_template and given.chat_template.absolute())


def store_flags(given: Namespace, *, update: bool = False, keeps_weights: bool = False) -> tuple[LocalModel, bool]:
    """Sets the flags in the model's graph, and keeps what else it says. Tells whether that changed the graph.

    With `keeps_weights`, a graph goes on naming its weights although another GGUF file is pulled.
    """
    if given.chat_template:
        raise SetupError("A graph cannot name a template. Save yours as chat_template.jinja in the model's folder.")
    local = _at_its_graph(given, _pull_if_needed(given, update))
    if given.model_path:
        refuse_to_write(local.folder)
    folder, path = local.folder, local.folder / GRAPH_FILE
    stored = stored_graph(folder)
    if stored and keeps_weights and (folder / _weights_of(stored)).exists():
        local = dataclasses.replace(local, weights=None)
    graph = _with_flags(given, local, stored, logger.warning)
    model_settings(folder.name, folder, graph, None)  # refuses what cannot be served
    options = {**graph.options, **{flag: name for flag, name in _parser_names(given).items() if flag in graph.options}}
    if stored and stored.kind == graph.kind:
        options = {key: value for key, value in options.items() if stored.options.get(key) != value}
    elif stored:
        shutil.copyfile(path, saved := backup_path(path))
        logger.warning("%s was for %s. It is saved as %s.", path, stored.kind.name, saved.name)
    if options:
        write_graph(path, graph.kind, options)
    if stored and local.weights not in (None, before := _weights_of(stored)):
        logger.warning("%s now serves %s, in place of %s.", path, local.weights, before or TEXT_GRAPH)
    return local, bool(options)


def _at_its_graph(given: Namespace, local: LocalModel) -> LocalModel:
    """Moved into the version that is served, if the graph is there."""
    folder = local.folder if local.weights else graph_folder(local.folder, given.model_version_policy)
    if folder == local.folder or not (folder / GRAPH_FILE).exists():
        return local
    return dataclasses.replace(local, folder=folder, draft=local.draft and f"../{local.draft}")


def _with_flags(given: Namespace, local: LocalModel, stored: Graph | None, warn: Callable[[str], None]) -> Graph:
    """Each flag overrides one setting of the stored graph, or of the default one."""
    kind = KINDS.get(given.task) or (TEXT if local.weights else stored.kind if stored else None)
    if stored and stored.kind == kind:
        graph = stored
    else:
        before = stored.options if stored else {}
        graph = default_graph(local.folder, kind, local.weights or before.get("models_path"))
        shared = {key: value for key, value in before.items() if applies(key, graph.kind)}
        graph = Graph(graph.kind, {**graph.options, **shared})
    options = {**graph.options, **translate.graph_options(given, graph, warn)}
    if local.weights not in (None, _weights_of(graph)):
        options["models_path"] = local.weights
    if local.draft:
        options["draft_models_path"] = local.draft
        # For OVMS, which must be told.
        if (is_eagle3 := describes_eagle3(ModelFolder(local.folder / local.draft).config)) or _EAGLE3 in options:
            options[_EAGLE3] = is_eagle3
    return Graph(graph.kind, options)


def _weights_of(graph: Graph) -> str:
    return str(graph.options["models_path"]).removeprefix("./")


@showing_pulls()
def _pull_if_needed(given: Namespace, update: bool = False) -> LocalModel:
    check_flags(given)
    repository, overwrite, fetched = translate.repository(given), bool(given.overwrite_models), False
    draft = find_source(given.draft_source_model, repository) if given.draft_source_model else None
    if given.source_model:
        main = source(given)
        name, folder = main.served_name, repository / main.name
        if not folder.exists():
            _mention_other_copy(main.name)
        fetched = pull(main, folder, overwrite=overwrite, update=update)
        weights = stored_gguf(main, folder)
    else:
        if not draft and (flags := translate.flags_given(given, *translate.PULL_FLAGS)):
            logger.warning("Ignoring %s: nothing is pulled for --model_path.", flags)
        folder, weights = Path(os.path.normpath(given.model_path.absolute())), None
        if not folder.exists():
            raise SetupError(
                f"--model_path {given.model_path} does not exist. For a model on the hub, use --source_model."
            )
        if folder.is_file():
            if not is_gguf(folder):
                raise SetupError(f"--model_path takes a folder or a GGUF file. Did you mean {given.model_path.parent}?")
            folder, weights = folder.parent, folder.name
        name = Path(weights).stem if weights else model_name(folder)
    inside = None
    if draft:
        inside = draft.served_name.replace("/", "-").replace(":", "-")
        draft = dataclasses.replace(draft, kind=TEXT, export=translate.export_settings(given))
        pull(draft, folder / inside, overwrite=overwrite)
    return LocalModel(name, folder, weights, inside, fetched)


def _mention_other_copy(name: str) -> None:
    """By default the verbs and the flags keep their models in different places."""
    for other in (user_models(), translate.FLAGS_REPOSITORY.absolute()):
        with suppress(SetupError, OSError):
            if (other / name).is_dir() and name in stored_names(other):
                flag = command_line(["--model_repository_path", str(other)])
                logger.warning("%s is already in %s. To use that copy, press Ctrl-C and add %s", name, other, flag)


def check_flags(given: Namespace) -> None:
    """Refuses wrong flags before a pull, which may take an hour."""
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
