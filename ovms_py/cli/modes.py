"""What the command does in each mode. Heavy libraries are imported by the mode that needs them."""

import logging
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ovms_py.cli import one_model, stored_models, translate
from ovms_py.cli.flags import WITHOUT_EFFECT
from ovms_py.errors import SetupError
from ovms_py.repository import config
from ovms_py.repository.catalog import CatalogReader
from ovms_py.repository.graph import GRAPH_FILE
from ovms_py.repository.paths import stays_inside
from ovms_py.settings import Catalog

logger = logging.getLogger(__name__)


def run(given: Namespace) -> None:
    for reason, names in WITHOUT_EFFECT.items():
        if flags := translate.among(given, *names.split()):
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
        if flags := translate.among(given, *single, *translate.MODEL_FLAGS, *translate.PULL_FLAGS):
            raise SetupError(
                f"{flags} cannot be used with a config.json, where each model's settings are in its {GRAPH_FILE}.\n"
                "Store them there with --configure, or serve one model with --model_path or --source_model."
            )
        settings, read_catalog = translate.server_settings(given, path), CatalogReader(path, translate.cache_dir(given))
    else:
        raise SetupError("Say what to serve with --source_model, --model_path or --config_path. --help has examples.")

    from ovms_py.cli.server import serve

    serve(settings, read_catalog)


def _with_aliases(read_catalog: Callable[[], Catalog], aliases: Sequence[str]) -> Catalog:
    catalog = read_catalog()
    models = {model.name: model for model in catalog.models}
    models |= {alias: replace(model, name=alias) for model in catalog.models for alias in aliases}
    refused = {name: why for main, why in catalog.refused.items() for name in (main, *aliases)}
    return Catalog(list(models.values()), refused)


def _add_to_config(given: Namespace) -> None:
    path = _config_to_edit(given)
    if given.model_path:
        folder = given.model_path
        # As in OVMS, a relative path starts at the config's folder; but one that exists only from here is meant so.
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
        config.add_model(path, name, folder.as_posix())
        print(f"Added {name} to {path}")
    if not (path.parent / folder).exists():
        logger.warning("%s does not exist yet.", path.parent / folder)


def _remove_from_config(given: Namespace) -> None:
    path = _config_to_edit(given)
    for name in (given.model_name, *given.aliases):
        config.remove_model(path, name)
        print(f"Removed {name} from {path}")


def _config_to_edit(given: Namespace) -> Path:
    path = translate.config_path(given)
    if path is None or given.model_name is None:
        raise SetupError(f"--{given.mode} needs --config_path and --model_name.")
    if flags := translate.among(given, *translate.MODEL_FLAGS):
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

    print(remote.status(translate.server_settings(given, None)))


def _unload(given: Namespace) -> None:
    if not (first := given.model_name or given.source_model):
        raise SetupError("--unload needs --model_name. --status shows what is loaded.")

    from ovms_py.cli import remote

    for name in (first, *given.aliases):
        print(remote.unload(translate.server_settings(given, None), name))


def _list_devices(given: Namespace) -> None:
    from ovms_py.engine.genai.devices import describe_devices

    print(describe_devices())


def _version(given: Namespace) -> None:
    from importlib.metadata import version

    for package in ("ovms-py", "openvino", "openvino-genai", "openvino-tokenizers"):
        print(package, version(package))


_MODES: dict[str | None, Callable[[Namespace], None]] = {
    None: _serve,
    "pull": stored_models.pull,
    "configure": stored_models.configure,
    "list_models": stored_models.list_models,
    "update_model": stored_models.update,
    "delete_model": stored_models.delete,
    "add_to_config": _add_to_config,
    "remove_from_config": _remove_from_config,
    "inspect_model": _inspect_model,
    "status": _status,
    "unload": _unload,
    "list_devices": _list_devices,
    "version": _version,
}
