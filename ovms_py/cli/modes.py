"""What the command does in each mode. Heavy libraries are imported by the mode that needs them."""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ovms_py.cli import one_model, translate
from ovms_py.cli.flags import WITHOUT_EFFECT
from ovms_py.cli.progress_line import showing_pulls
from ovms_py.cli.terminal import table, versions
from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.provenance import read_provenance
from ovms_py.progress import human_size
from ovms_py.repository import pull
from ovms_py.repository.config import config_json
from ovms_py.repository.config.catalog import CatalogReader, list_models
from ovms_py.repository.config.graph import GRAPH_FILE, stored_graph
from ovms_py.repository.config.model_settings import default_graph, graph_folder
from ovms_py.repository.paths import locate, stays_inside
from ovms_py.repository.pull.sources import Source, is_stored_name, on_hub, stored_gguf
from ovms_py.repository.versions import current_version
from ovms_py.settings import Catalog, ServerSettings

logger = logging.getLogger(__name__)


def run(given: Namespace) -> None:
    for reason, names in WITHOUT_EFFECT.items():
        if flags := translate.flags_given(given, *names.split()):
            logger.warning("Ignoring %s: %s.", flags, reason)
    if given.aliases and given.mode not in (None, "add_to_config", "remove_from_config", "status", "unload"):
        raise SetupError(f"--{given.mode} takes one --model_name. Put a name that has spaces in quotes.")
    _MODES[given.mode](given)


def _serve(given: Namespace) -> None:
    if given.config_path is None and (given.model_path or given.source_model):
        settings = translate.server_settings(given, None)
        read_catalog: Callable[[], Catalog] = partial(_with_aliases, one_model.catalog_reader(given), given.aliases)
    elif path := translate.config_path(given):
        single = ("model_path", "source_model", "model_name", "chat_template")
        if flags := translate.flags_given(given, *single, *translate.MODEL_FLAGS, *translate.PULL_FLAGS):
            raise SetupError(
                f"{flags} cannot be used with a config.json, where each model's settings are in its {GRAPH_FILE}.\n"
                "Store them there with --configure, or serve one model with --model_path or --source_model."
            )
        settings, read_catalog = translate.server_settings(given, path), CatalogReader(path, translate.cache_dir(given))
    else:
        raise SetupError("Say what to serve with --source_model, --model_path or --config_path. --help has examples.")
    serve(settings, read_catalog)


def serve(settings: ServerSettings, read_catalog: Callable[[], Catalog]) -> None:
    from ovms_py.engine.process import importing
    from ovms_py.engine.supervisor import spare_worker

    with spare_worker(settings):
        with importing():
            from ovms_py.cli import server

        server.serve(settings, read_catalog)


def _with_aliases(read_catalog: Callable[[], Catalog], aliases: Sequence[str]) -> Catalog:
    catalog = read_catalog()
    models = {model.name: model for model in catalog.models}
    models |= {alias: replace(model, name=alias) for model in catalog.models for alias in aliases}
    refused = {name: why for main, why in catalog.refused.items() for name in (main, *aliases)}
    return Catalog(list(models.values()), refused)


def _pull(given: Namespace) -> None:
    if not given.source_model:
        raise SetupError("--pull needs --source_model ORG/NAME.")
    model, wrote = one_model.store_flags(given)
    if not model.fetched:
        state = _revision(model.folder / (model.weights or ""))
        print(f"{model.name} is in the repository already, at {state}. --update_model looks for a newer one.")
    if model.fetched or wrote:
        print(f"Wrote {model.folder / GRAPH_FILE}")


def _configure(given: Namespace) -> None:
    if not (given.model_path or given.source_model):
        raise SetupError("--configure needs --model_path DIR.")
    print(f"Wrote {one_model.store_flags(given)[0].folder / GRAPH_FILE}")


@showing_pulls()
def _update_model(given: Namespace) -> None:
    name = _stored_name(given)
    folder = translate.repository(given) / name
    if is_stored_name(name):
        pull.recover(folder)
    if not (is_stored_name(name) and folder.is_dir()):
        raise SetupError(f"{translate.repository(given)} holds no model {name}. --list_models shows what it holds.")
    if flags := translate.flags_given(given, *translate.MODEL_FLAGS, "weight_format", "extra_quantization_params"):
        raise SetupError(f"--update_model keeps a model's settings. To change {flags}, use --pull.")
    named = one_model.source(given) if given.source_model else None
    file = stored_gguf(named, folder) if named else given.gguf_filename
    if named and named.gguf_tag and not file:
        raise SetupError(f"{folder} has no GGUF file for the tag {named.gguf_tag}. --pull fetches it.")
    weights = folder / file if file else served(folder)[1]
    source = named or _recorded_source(name, weights)
    gguf = weights.relative_to(folder).as_posix() if weights.suffix == ".gguf" and folder in weights.parents else None
    source = replace(source, gguf_filename=source.gguf_filename or gguf, export=translate.export_settings(given))
    before = _revision(weights)
    if pull.pull(source, folder, update=True, overwrite=bool(given.overwrite_models)):
        print(f"Updated {name} from {before} to {_revision(weights)}")
    else:
        print(f"{name} is up to date, at {_revision(weights)}")


def _delete_model(given: Namespace) -> None:
    name = _stored_name(given)
    if given.gguf_filename:
        raise SetupError(f"--delete_model deletes all of {name}. For one GGUF file, give --source_model {name}:TAG.")
    folder, file = translate.repository(given) / name, None
    source = one_model.source(given) if given.source_model else None
    if source and source.gguf_tag and not (file := stored_gguf(source, folder)):
        raise SetupError(f"{folder} holds no GGUF file for the tag {source.gguf_tag}.")
    delete(given, name, file)
    print(f"Deleted {folder / (file or '')}")


def delete(given: Namespace, name: str, gguf_file: str | None = None) -> None:
    root = translate.repository(given)
    pull.delete(root, name, [gguf_file] if gguf_file else None)
    if (root / name).exists():
        return
    path = translate.config_path(given) or root / config_json.CONFIG_FILE
    with suppress(SetupError):
        for entry in config_json.read_config(path).entries:
            if entry.folder(path) == locate(name, root):
                logger.warning("%s still lists %s. --remove_from_config takes it out.", path, entry.name)


def _list_models(given: Namespace) -> None:
    root = translate.repository(given)
    names = list_models(root)
    if not given.details:
        print("".join(f"{name}\n" for name in names), end="")
        return
    headings = ("NAME", "KIND", "ARCHITECTURE", "PRECISION", "SIZE", "REVISION")
    print(table([headings, *(_details(root, name) for name in names)]))


def _details(root: Path, name: str) -> tuple[str, ...]:
    kind, weights = served(root / name)
    model = ModelFolder(weights).summary
    revision = _pin(model.revision, model.pinned) if model.revision else None
    cells = (name, kind, model.architecture, model.precision, human_size(model.size), revision)
    return tuple("-" if cell is None else cell for cell in cells)


def served(folder: Path) -> tuple[str | None, Path]:
    """A folder's kind, if it can be served, and the weights that its graph names."""
    try:
        home = graph_folder(folder)
        graph = stored_graph(home) or default_graph(home)
        return graph.kind.name, current_version(locate(graph.options["models_path"], home))
    except (SetupError, OSError):
        return None, folder


def _stored_name(given: Namespace) -> str:
    if given.source_model:
        return one_model.source(given).name
    if not given.model_name:
        raise SetupError(f"--{given.mode} needs --model_name, as --list_models shows it.")
    return str(given.model_name).replace("\\", "/").removesuffix("/")


def _recorded_source(name: str, weights: Path) -> Source:
    if (record := read_provenance(weights)) is None:
        raise SetupError(f"Nothing records where {name} came from. Say it with --source_model.")
    return Source(name, folder=Path(record.source)) if record.is_local else on_hub(record.source)


def _revision(weights: Path) -> str:
    record = read_provenance(weights)
    return f"revision {_pin(record.revision, record.pinned)}" if record and record.revision else "an unknown revision"


def _pin(revision: str, pinned: str | None) -> str:
    if pinned is None:
        return revision[:12]
    return f"{revision[:12]} (pinned)" if revision.startswith(pinned) else f"{revision[:12]} (pinned to {pinned})"


def _add_to_config(given: Namespace) -> None:
    path = _config_to_edit(given)
    if given.model_path:
        folder = given.model_path
        # As in OVMS, a relative path starts at the config's folder, unless it exists only from the current one.
        if folder.exists() and not (path.parent / folder).exists():
            folder = folder.absolute()
    elif not stays_inside(given.model_name):
        raise SetupError(f"The name {given.model_name} leads out of the repository. Give the folder as --model_path.")
    elif given.model_repository_path or os.environ.get(translate.REPOSITORY_VARIABLE):
        folder = translate.repository(given) / given.model_name
    else:
        folder = Path(given.model_name)
    if folder.is_relative_to(path.parent):
        folder = folder.relative_to(path.parent)  # so that the repository can be moved or mounted elsewhere
    for name in (given.model_name, *given.aliases):
        config_json.add_model(path, name, folder.as_posix())
        print(f"Added {name} to {path}")
    if not (path.parent / folder).exists():
        logger.warning("%s does not exist yet.", path.parent / folder)


def _remove_from_config(given: Namespace) -> None:
    path = _config_to_edit(given)
    for name in (given.model_name, *given.aliases):
        config_json.remove_model(path, name)
        print(f"Removed {name} from {path}")


def _config_to_edit(given: Namespace) -> Path:
    path = translate.config_path(given)
    if path is None or given.model_name is None:
        raise SetupError(f"--{given.mode} needs --config_path and --model_name.")
    if flags := translate.flags_given(given, *translate.MODEL_FLAGS):
        logger.warning("Ignoring %s: --configure stores a model's settings, in its %s.", flags, GRAPH_FILE)
    return path


def _inspect_model(given: Namespace) -> None:
    if not (given.model_path or given.source_model):
        raise SetupError("--inspect_model needs --model_path or --source_model.")
    settings = one_model.settings(given)

    from ovms_py.cli.inspection import inspect

    print(inspect(settings))


def _status(given: Namespace) -> None:
    from ovms_py.cli import remote

    print(remote.status_table(remote.Remote(translate.server_settings(given, None)).loaded()))


def _unload(given: Namespace) -> None:
    if not (first := given.model_name or given.source_model):
        raise SetupError("--unload needs --model_name. --status shows what is loaded.")

    from ovms_py.cli import remote

    for name in (first, *given.aliases):
        print(remote.Remote(translate.server_settings(given, None)).unload(name))


def _check(given: Namespace) -> None:
    from ovms_py.cli.check import check

    report = check(given)
    print(report.as_json() if given.json else report.as_text())
    if not report.is_ok:
        sys.exit(1)


def _list_devices(given: Namespace) -> None:
    from ovms_py.engine.genai.devices import describe_devices

    print(describe_devices())


def _version(given: Namespace) -> None:
    for package, version in versions().items():
        print(package, version)


_MODES: dict[str | None, Callable[[Namespace], None]] = {
    None: _serve,
    "pull": _pull,
    "configure": _configure,
    "list_models": _list_models,
    "update_model": _update_model,
    "delete_model": _delete_model,
    "add_to_config": _add_to_config,
    "remove_from_config": _remove_from_config,
    "inspect_model": _inspect_model,
    "status": _status,
    "unload": _unload,
    "check": _check,
    "list_devices": _list_devices,
    "version": _version,
}
