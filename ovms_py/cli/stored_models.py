"""The commands that fill, list and empty the repository."""

import logging
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ovms_py.cli import one_model, translate
from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.provenance import read_provenance
from ovms_py.repository import catalog
from ovms_py.repository import pull as repository
from ovms_py.repository.config import CONFIG_FILE, read_config
from ovms_py.repository.graph import GRAPH_FILE, read_graph
from ovms_py.repository.model_settings import default_graph
from ovms_py.repository.needs import in_units
from ovms_py.repository.paths import locate
from ovms_py.repository.source import Source, is_stored_name, on_hub

logger = logging.getLogger(__name__)


def pull(given: Namespace) -> None:
    if not given.source_model:
        raise SetupError("--pull needs --source_model ORG/NAME.")
    model, wrote = one_model.store_flags(given)
    if not model.fetched:
        state = _revision(model.folder / (model.weights or ""))
        print(f"{model.name} is in the repository already, at {state}. --update_model looks for a newer one.")
    if model.fetched or wrote:
        print(f"Wrote {model.folder / GRAPH_FILE}")


def configure(given: Namespace) -> None:
    if not (given.model_path or given.source_model):
        raise SetupError("--configure needs --model_path DIR.")
    print(f"Wrote {one_model.store_flags(given)[0].folder / GRAPH_FILE}")


def update(given: Namespace) -> None:
    name = _stored_name(given)
    folder = translate.repository(given) / name
    if is_stored_name(name):
        repository.recover(folder)
    if not (is_stored_name(name) and folder.is_dir()):
        raise SetupError(f"{translate.repository(given)} holds no model {name}. --list_models shows what it holds.")
    if flags := translate.among(given, *translate.MODEL_FLAGS, "weight_format", "extra_quantization_params"):
        raise SetupError(f"--update_model keeps a model's settings. To change {flags}, use --pull.")
    weights = folder / given.gguf_filename if given.gguf_filename else _served(folder)[1]
    source = one_model.source(given) if given.source_model else _recorded_source(name, weights)
    gguf = weights.relative_to(folder).as_posix() if weights.suffix == ".gguf" and folder in weights.parents else None
    source = replace(source, gguf_filename=source.gguf_filename or gguf, export=translate.export_settings(given))
    before = _revision(weights)
    if repository.pull(source, folder, update=True, overwrite=bool(given.overwrite_models)):
        print(f"Updated {name} from {before} to {_revision(weights)}")
    else:
        print(f"{name} is up to date, at {_revision(weights)}")


def delete(given: Namespace) -> None:
    name, root = _stored_name(given), translate.repository(given)
    if given.gguf_filename:
        raise SetupError(f"--delete_model deletes all of {name}. To be rid of one GGUF file, delete that file.")
    repository.delete(root, name)
    print(f"Deleted {root / name}")
    path = translate.config_path(given) or root / CONFIG_FILE
    with suppress(SetupError):
        for entry in read_config(path).entries:
            if locate(entry.base_path or entry.name, path.parent) == locate(name, root):
                logger.warning("%s still lists %s. --remove_from_config takes it out.", path, entry.name)


def list_models(given: Namespace) -> None:
    root = translate.repository(given)
    names = catalog.list_models(root)
    if not given.details:
        print("".join(f"{name}\n" for name in names), end="")
        return
    rows = [("NAME", "KIND", "ARCHITECTURE", "PRECISION", "SIZE", "REVISION"), *(_row(root, name) for name in names)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(root: Path, name: str) -> tuple[str, ...]:
    kind, weights = _served(root / name)
    model = ModelFolder(weights).summary
    revision = _pin(model.revision, model.pinned) if model.revision else None
    cells = (name, kind, model.architecture, model.precision, in_units(model.size), revision)
    return tuple("-" if cell is None else cell if cell.isprintable() else ascii(cell) for cell in cells)


def _served(folder: Path) -> tuple[str | None, Path]:
    """A folder's kind, if it can be served, and the weights that its graph names."""
    try:
        graph = read_graph(folder / GRAPH_FILE) if (folder / GRAPH_FILE).exists() else default_graph(folder)
        return graph.kind.name, locate(graph.options["models_path"], folder)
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
