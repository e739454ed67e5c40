"""The verbs that pull, serve, list and delete models."""

import json
import logging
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
from ovms_py.repository.pull.sources import is_stored_name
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
    found = None if Path(given.model).is_dir() else names.find(given.model, stored, names.SUGGESTED)
    given.source_model = found or given.model.removesuffix(":latest")
    if found in stored and (record := read_provenance(repository / str(found))) and record.is_local:
        given.source_model, given.model_name = record.source, found
    with names.correcting(given.source_model, stored):
        source = one_model.source(given)
        record = read_provenance(modes.served(repository / source.name)[1])
        update = bool(record and record.source == source.location) and not _has_model_flags(given)
        model, _ = one_model.store_flags(given, update=update)
    state = "is ready" if model.fetched else "is up to date" if update else "is already"
    print(f"{model.name} {state} in {repository}")


def _has_model_flags(given: Namespace) -> bool:
    return bool(translate.flags_given(given, *translate.MODEL_FLAGS))


def _list_stored(given: Namespace) -> None:
    repository = translate.repository(given)
    models = [_facts(repository, name) for name in stored_names(repository)]
    if given.json:
        print(json.dumps(models, indent=2))
    elif models:
        print(table([("NAME", "KIND", "PRECISION", "SIZE", "MODIFIED"), *map(_row, models)]))
    else:
        print(f"{repository} holds no model. `ovms-py pull` suggests some.")


def _facts(repository: Path, name: str) -> dict[str, Any]:
    kind, weights = modes.served(repository / name)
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
        "path": str(repository / name),
    }


def _row(model: dict[str, Any]) -> list[str]:
    modified = (model["modified"] or "")[:16].replace("T", " ")
    cells = (model["name"], model["kind"], model["precision"], human_size(model["size_bytes"]), modified)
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
    wanted = list(dict.fromkeys(name.removesuffix(":latest").replace("\\", "/").rstrip("/") for name in given.models))
    for name in wanted:
        is_unfinished = is_stored_name(name) and Staging(repository / name).folder.is_dir()
        if not (name in stored or is_unfinished):
            hint = names.nearest(name, stored) or " `ovms-py ls` shows what it holds."
            raise SetupError(f"{repository} holds no model {name}.{hint}")
    for name in wanted:
        modes.delete(given, name)
        if not given.json:
            print(f"Deleted {name}")
    if given.json:
        print(json.dumps([{"name": name, "path": str(repository / name)} for name in wanted], indent=2))


VERBS: dict[str, Callable[[Namespace], None]] = {
    "run": _suggest,  # with a model, it is `answer.run`
    "serve": _serve,
    "pull": _pull,
    "ls": _list_stored,
    "ps": _list_loaded,
    "stop": _stop,
    "rm": _remove,
}
