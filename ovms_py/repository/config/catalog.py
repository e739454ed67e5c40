"""The models that a config.json lists, or that a repository holds."""

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.kinds import TEXT
from ovms_py.model_files.layout import gguf_tags, hub_cache_entry, is_gguf, language_graph, stored_ggufs
from ovms_py.repository.config.config_json import Entry, read_config
from ovms_py.repository.config.graph import GRAPH_FILE, Graph, read_graph, stored_graph
from ovms_py.repository.config.model_settings import default_graph, graph_folder, model_settings
from ovms_py.repository.paths import is_plain_text, locate, stays_inside
from ovms_py.repository.versions import current_version, has_versions
from ovms_py.settings import Catalog, ModelSettings

logger = logging.getLogger(__name__)


class _Warnings:
    """Gives each once while its cause lasts."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._given:
                logger.warning("%s", warning)
        self._given = set(warnings)


class CatalogReader:
    """Reads config.json and its graphs at every call."""

    def __init__(self, config_path: Path, cache_dir: Path | None = None) -> None:
        self._config_path, self._cache_dir = config_path, cache_dir
        self._warnings = _Warnings()

    def __call__(self) -> Catalog:
        models: list[ModelSettings] = []
        refused: dict[str, str] = {}
        names: set[str] = set()
        config = read_config(self._config_path)
        warnings = [f"{self._config_path}: {warning}" for warning in config.warnings]
        for entry in config.entries:
            if entry.name in names:
                warnings.append(f"{self._config_path} lists {entry.name} more than once. The first entry counts.")
                continue
            names.add(entry.name)
            try:
                models.append(self._read(entry, warnings))
            except (SetupError, OSError) as error:
                refused[entry.name] = " ".join([*entry.warnings, str(error)])  # a mistyped key may be the cause
        self._warnings.give(warnings)
        return Catalog(models, refused)

    def _read(self, entry: Entry, warnings: list[str]) -> ModelSettings:
        if not entry.base_path and not stays_inside(entry.name):
            raise SetupError(f"The name {entry.name} leads out of the repository. Give the model a base_path.")
        folder, policy = entry.folder(self._config_path), entry.model_version_policy
        folder = folder if entry.graph_path else graph_folder(folder, policy)
        path = locate(entry.graph_path or GRAPH_FILE, folder)
        if is_gguf(folder):
            folder, graph = folder.parent, default_graph(folder.parent, TEXT, folder.name)
        elif entry.graph_path or path.exists():
            folder, graph = path.parent, read_graph(path)
        else:
            graph = default_graph(folder)
        settings = model_settings(entry.name, folder, graph, self._cache_dir, policy)
        warnings += graph.warnings
        warnings += [f"{self._config_path}: {warning}" for warning in entry.warnings]
        return settings


class RepositoryReader:
    """Reads every model of a repository at every call. `adjust` lays the operator's flags over each graph."""

    def __init__(self, repository: Path, cache_dir: Path | None, adjust: Callable[[Graph], Graph]) -> None:
        self._repository, self._cache_dir, self._adjust = repository, cache_dir, adjust
        self._warnings = _Warnings()

    def __call__(self) -> Catalog:
        models, refused, warnings = [], {}, list[str]()
        for name in stored_names(self._repository):
            try:
                folder = graph_folder(self._repository / name)
                graph = stored_graph(folder) or default_graph(folder)
                models.append(model_settings(name, folder, self._adjust(graph), self._cache_dir))
                for tag, file in gguf_tags(stored_ggufs(folder)).items():  # the graph's own file becomes an alias
                    tagged = Graph(graph.kind, {**graph.options, "models_path": file})
                    models.append(model_settings(f"{name}:{tag}", folder, self._adjust(tagged), self._cache_dir))
                warnings += graph.warnings
            except (SetupError, OSError) as error:
                refused[name] = str(error)
        self._warnings.give(warnings)
        return Catalog(models, refused)


def stored_names(repository: Path) -> list[str]:
    """Those that a client can name. A repository that nothing was pulled into yet is empty."""
    return list(filter(is_plain_text, list_models(repository))) if repository.exists() else []


def list_models(repository: Path) -> list[str]:
    """The folders that hold a graph, OpenVINO weights or versions of those, relative to the repository."""
    if not repository.is_dir():
        raise SetupError(f"The repository {repository} is not a folder. Name one with --model_repository_path.")
    return sorted(folder.relative_to(repository).as_posix() for folder in _model_folders(repository))


def _model_folders(repository: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(repository, followlinks=True):
        folder = Path(parent)
        if folder != repository and (GRAPH_FILE in files or language_graph(folder) or _has_only_versions(folder)):
            yield folder
            folders.clear()  # a draft model inside belongs to this one
        # Hidden folders hold unfinished pulls, and a link to a parent folder would make the walk endless.
        above = {folder.resolve(), *(path.resolve() for path in folder.parents)}
        folders[:] = [name for name in folders if not name.startswith(".") and (folder / name).resolve() not in above]


def _has_only_versions(folder: Path) -> bool:
    """If it also holds other models, it is a publisher's folder, and the numbers are names."""
    if not has_versions(folder):
        return False
    version = current_version(folder)
    if not (language_graph(version) or (version / GRAPH_FILE).exists() or any(version.glob("*.gguf"))):
        return False
    inside = (model.relative_to(folder).as_posix() for model in _model_folders(folder))
    return bool(hub_cache_entry(folder)) or all(name.isdecimal() for name in inside)
