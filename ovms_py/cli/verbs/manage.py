"""The verbs that pull, serve, list and delete models."""

import json
import logging
import os
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from ovms_py.cli import modes, one_model, translate
from ovms_py.cli.remote import NoServer, Refusal, Remote, status_table
from ovms_py.cli.terminal import printable, table
from ovms_py.cli.verbs import names, servers
from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.provenance import read_provenance
from ovms_py.progress import human_size
from ovms_py.repository.config.catalog import RepositoryReader, stored_names
from ovms_py.repository.config.graph import Graph
from ovms_py.repository.pull.sources import Source, is_stored_name, stored_gguf
from ovms_py.repository.pull.staging import Staging
from ovms_py.serving.suggestions import this_machine

logger = logging.getLogger(__name__)


def _suggest(given: Namespace) -> None:
    print(names.advice(given.verb, stored_names(translate.repository(given)), this_machine()))


def _serve(given: Namespace) -> None:
    one_model.check_flags(given)
    repository, warn = translate.repository(given), cache(logger.debug)  # no flag suits every kind of model

    def with_flags(graph: Graph) -> Graph:
        return Graph(graph.kind, {**graph.options, **translate.graph_options(given, graph, warn)})

    read_catalog = RepositoryReader(repository, translate.cache_dir(given), with_flags)
    read_catalog()  # a repository that is a file is refused before the server listens
    settings = replace(translate.server_settings(given, None), repository=repository, load_on_demand=True)
    modes.serve(settings, read_catalog)


def _pull(given: Namespace) -> None:
    """A model that is stored is brought up to date, unless flags are only to be stored with it."""
    if not given.model:
        return _suggest(given)
    repository = translate.repository(given)
    stored = stored_names(repository)
    stored += names.tags(repository, stored)
    _name_source(given, repository, stored)
    with names.correcting(given.source_model, stored):
        source = one_model.source(given)
        folder = repository / source.name
        weights = _pulled_from(source, folder)
        update = bool(weights) and not translate.flags_given(given, *translate.MODEL_FLAGS)
        may_keep_file = update and not given.overwrite_models and not stored_gguf(source, folder)
        if may_keep_file and weights and weights.is_file() and folder in weights.parents:
            given.gguf_filename = weights.relative_to(folder).as_posix()  # and not the source's usual quantisation
        # Apps may be using the name without a tag.
        model, _ = one_model.store_flags(given, update=update, keeps_weights=bool(source.gguf_tag))
    state = "is ready" if model.fetched else "is up to date" if update else "is already"
    print(f"{model.name} {state} in {repository}")


def _name_source(given: Namespace, repository: Path, stored: list[str]) -> None:
    """A stored model's name stands for where it came from, which may be a folder on this machine."""
    is_folder = os.path.isdir(given.model) and given.model not in stored  # noqa: PTH112 (Path's raises)
    found = None if is_folder else names.find(given.model, stored, names.SUGGESTED)
    given.source_model = found or given.model.removesuffix(":latest")
    if found in stored and (record := read_provenance(repository / str(found))) and record.is_local:
        given.source_model, given.model_name = record.source, found


def _pulled_from(source: Source, folder: Path) -> Path | None:
    """The weights in `folder` that an earlier pull took from this source."""
    file = stored_gguf(source, folder)
    if source.gguf_tag and not file:
        return None
    weights = folder / file if file else modes.served(folder)[1]
    record = read_provenance(weights)
    return weights if record and record.source == source.location else None


def _list_stored(given: Namespace) -> None:
    repository = translate.repository(given)
    models = [model for name in stored_names(repository) for model in _models_in(repository, name)]
    if given.json:
        print(json.dumps(models, indent=2))
    elif models:
        print(table([("NAME", "KIND", "WEIGHTS", "SIZE", "MODIFIED"), *map(_row, models)]))
    else:
        print(f"{repository} holds no model. `ovms-py pull` suggests some.")


def _models_in(repository: Path, name: str) -> list[dict[str, Any]]:
    """A folder can hold several GGUF files, and each takes its own room."""
    kind, _ = modes.served(repository / name)
    return [_facts(each, kind, weights) for weights, each in _weights_in(repository, name).items()]


def _weights_in(repository: Path, name: str) -> dict[Path, str]:
    """Each with the name that `ls` shows for it."""
    tagged = {file: tag for tag, file in reversed(names.tags(repository, [name]).items())}
    return {modes.served(repository / name)[1]: name} | tagged


def _facts(name: str, kind: str | None, weights: Path) -> dict[str, Any]:
    folder = ModelFolder(weights)
    modified, files = None, folder.summary
    with suppress(OSError):
        seconds = (folder.graph_file or weights).stat().st_mtime
        modified = datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
    return {
        "name": name,
        "kind": kind,
        "architecture": files.architecture,
        "precision": files.precision,
        "size_bytes": files.size,
        "modified": modified,
        "source": files.source,
        "revision": files.revision,
        "path": str(weights),
    }


def _row(model: dict[str, Any]) -> list[str]:
    kind, modified = (model["kind"] or "").removesuffix("_generation"), (model["modified"] or "").partition("T")[0]
    cells = (model["name"], kind, model["precision"], human_size(model["size_bytes"]), modified)
    return [cell or "-" for cell in cells]


def _list_loaded(given: Namespace) -> None:
    models = [model for _, model in _loaded(given)]
    print(json.dumps(models, indent=2) if given.json else status_table(models))


def _loaded(given: Namespace) -> list[tuple[Remote, dict[str, Any]]]:
    """In the server, and in any `run` that has loaded its own model."""
    found, server = [], servers.named(given)
    for chat in servers.of_other_runs():
        with suppress(NoServer, Refusal):  # it has just ended
            found += [(chat, model) for model in chat.loaded()]
    try:
        return [*((server, model) for model in server.loaded()), *found]
    except NoServer:
        if given.rest_bind_address or given.tls_certificate:
            raise
        if not found:
            logger.info("No ovms-py answers at %s. `ovms-py serve` starts one.", server.url)
        return found


def _stop(given: Namespace) -> None:
    loaded = [(server, name) for server, model in _loaded(given) for name in (model["name"], *model["aliases"])]
    known = [name for _, name in loaded]
    for written in given.models:
        if (wanted := names.find(written, known)) is None:
            raise SetupError(f"{written} is not loaded.{names.nearest(written, known)}")
        for server in (server for server, name in loaded if name == wanted):
            print(printable(server.unload(wanted)))


def _remove(given: Namespace) -> None:
    """Only by its whole name. If any name is wrong, nothing is deleted."""
    repository = translate.repository(given)
    stored = stored_names(repository)
    tags = names.tags(repository, stored)
    wanted = dict.fromkeys(_to_delete(repository, [*stored, *tags], written) for written in given.models)
    for name in (name for name in wanted if name in stored):
        listed = _weights_in(repository, name)
        unnamed = [each for weights, each in listed.items() if each != name and weights not in map(tags.get, wanted)]
        if len(listed) > 1 and unnamed:  # `ls` shows each as a model of its own
            raise SetupError(
                f"Deleting {name} would also delete {' and '.join(unnamed)}.\n"
                f"To delete one GGUF file, give its name alone. To delete all: ovms-py rm {name} {' '.join(unnamed)}"
            )
    paths = {tags.get(name, repository / name): name for name in wanted}  # a file may have two tags
    for path, name in paths.items():
        if name not in tags:
            modes.delete(given, name)
        elif (folder := name.rpartition(":")[0]) not in wanted:
            modes.delete(given, folder, path.relative_to(repository / folder).as_posix())
        if not given.json:
            print(f"Deleted {name}")
    if given.json:
        print(json.dumps([{"name": name, "path": str(path)} for path, name in paths.items()], indent=2))


def _to_delete(repository: Path, known: list[str], written: str) -> str:
    """As it is stored, or the folder of a first pull that did not finish."""
    name = names.plain(written)
    if (found := names.find(name, known)) and found.lower() == name.lower():
        return found
    folder = name.partition(":")[0]
    if folder not in known and is_stored_name(folder) and Staging(repository / folder).folder.is_dir():
        return folder
    hint = names.nearest(name, known) or " `ovms-py ls` shows what it holds."
    raise SetupError(f"{repository} holds no model {name}.{hint}")


VERBS: dict[str, Callable[[Namespace], None]] = {
    "run": _suggest,  # with a model, it is `answer.run`
    "serve": _serve,
    "pull": _pull,
    "ls": _list_stored,
    "ps": _list_loaded,
    "stop": _stop,
    "rm": _remove,
}
