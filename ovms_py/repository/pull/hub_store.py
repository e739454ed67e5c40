"""The repository as a server's clients may change it, which is less than its owner may with the command.

A name always means the hub. A pull runs none of a model's code, and installs no package. Nothing is replaced or deleted
unless a pull wrote it, as the digests in its record prove, and can fetch it again.
"""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ovms_py.errors import Conflict, InvalidRequest, NotFound, RequestError, SetupError
from ovms_py.model_files.layout import language_graph, stored_ggufs
from ovms_py.model_files.provenance import Provenance, read_provenance, record_path
from ovms_py.packages import installer
from ovms_py.progress import Progress, watching
from ovms_py.repository.config.catalog import stored_names
from ovms_py.repository.config.graph import GRAPH_FILE, write_graph
from ovms_py.repository.config.model_settings import default_graph
from ovms_py.repository.pull import delete, is_already_pulled, pull
from ovms_py.repository.pull.sources import NoSuchModel, Source, on_hub, stored_gguf
from ovms_py.repository.pull.staging import Staging
from ovms_py.repository.pull.user_files import is_link, own_files, readable_graph

_LATEST = ":latest"  # Ollama's apps add it to a name
_QUICK_BYTES = 1_000_000  # a quick look reads no larger file
_LONGEST_PART = 200  # of a name, in bytes. File systems allow 255, and a pull adds to it


class HubStore:
    def __init__(self, repository: Path) -> None:
        self._repository = repository

    def identify(self, name: str) -> str:
        return _on_hub(name).served_name.lower()

    def pull(self, name: str) -> None:
        source = self._as_stored(_on_hub(name))
        folder = self._repository / source.name
        try:
            # In any letter case, as on Windows.
            if any(source.name.lower().startswith(f"{other.lower()}/") for other in stored_names(self._repository)):
                raise Conflict(f"{source.name} would be stored inside another model. Pull it on the server.")
            if any(folder.glob("*")) and (problem := _not_from_hub(source.name, folder)):
                raise Conflict(f"{source.name} is not pulled, since the model that is stored as that {problem}.")
            with installer.forbidden():
                pull(source, folder)
        except NoSuchModel as error:
            hint = "" if "/" in source.name else "\nModels come from that hub, as ORG/NAME, not from Ollama's library."
            raise NotFound(f"{error}{hint}", code="model_not_found") from None
        except SetupError as error:
            raise RequestError(str(error)) from None

    def why_kept(self, name: str) -> str | None:
        stored, only = self._find(name)
        try:
            return _why_kept(stored, self._repository / stored, only, _QUICK_BYTES)
        except OSError as error:
            return f"The files of {stored} cannot be read: {error.strerror}."

    def delete(self, name: str) -> None:
        def refuse_to_lose_anything() -> None:
            if reason := _why_kept(stored, self._repository / stored, only):
                raise Conflict(reason)

        def refuse_to_wait(_: Progress) -> None:
            raise Conflict(f"Another program is pulling {stored}. Delete it when that has ended.")

        stored, only = self._find(name)
        try:
            with watching(refuse_to_wait):
                delete(self._repository, stored, only, refuse_to_lose_anything)
        except SetupError as error:
            raise RequestError(str(error)) from None

    def _as_stored(self, source: Source) -> Source:
        """The hub ignores letter case, so a second spelling must not make a second copy."""
        stored = stored_names(self._repository)
        alike = [name for name in stored if name.lower() == source.name.lower()]
        return source if source.name in stored or len(alike) != 1 else replace(source, name=alike[0])

    def _find(self, name: str) -> tuple[str, list[str] | None]:
        """A folder's name, and which of its GGUF files are meant. None means all of the model.

        A tag or a revision that is not stored means no file, but only the unfinished pull of it.
        """
        stored = stored_names(self._repository)
        if name.removesuffix(_LATEST) in stored:
            return name.removesuffix(_LATEST), None
        with suppress(InvalidRequest):
            source = self._as_stored(_on_hub(name))
            folder = self._repository / source.name
            source = replace(source, gguf_filename=stored_gguf(source, folder))
            if source.name in stored and is_already_pulled(source, folder):
                return source.name, [source.gguf_filename] if source.gguf_filename else None
            if Staging(folder).folder.is_dir():
                return source.name, []
        raise NotFound(f"The model {name!r} does not exist.", param="model", code="model_not_found")


def _on_hub(name: str) -> Source:
    try:
        source = on_hub(name.removesuffix(_LATEST))
    except SetupError as error:
        raise InvalidRequest(f"Only a model on the hub can be pulled here. {error}", param="model") from None
    path = f"{source.name}/{source.gguf_filename or ''}".encode(errors="replace")
    if max(map(len, path.split(b"/"))) > _LONGEST_PART:
        raise InvalidRequest("That name is too long for a model on the hub.", param="model")
    return source


def _records(folder: Path) -> dict[Path, Provenance]:
    """By the weights that each describes: the folder itself, or a GGUF file in it."""
    models = (folder, *sorted(folder.rglob("*.gguf")))
    return {model: record for model in models if (record := read_provenance(model))}


def _not_from_hub(name: str, folder: Path) -> str | None:
    if is_link(folder):
        return "is a link to a folder elsewhere"
    if not (records := _records(folder).values()):
        return "has no record of a pull"
    if any(record.is_local for record in records):
        return "was converted from a folder"
    if other := next((record.source for record in records if record.source.lower() != name.lower()), None):
        return f"is a copy of {other}"
    return None


def _why_kept(name: str, folder: Path, only: list[str] | None, largest: float = float("inf")) -> str | None:
    """Files of more than `largest` bytes are taken to be unchanged."""
    from huggingface_hub import constants  # slow to import

    problem = None
    if any(record.is_local for model in Staging(folder).finished_models() for record in _records(model).values()):
        problem = "has a conversion of a folder that waits to be installed"
    elif only != [] and any(folder.glob("*")) and not (problem := _not_from_hub(name, folder)):
        records = _records(folder)
        pulled = {file: digest for record in records.values() for file, digest in (record.files or {}).items()}
        own = set(own_files(folder, pulled, largest))
        own -= {record_path(model).relative_to(folder).as_posix() for model in records}
        if folder not in records and _has_default_graph(folder):  # a GGUF file's record does not list the graph
            own.discard(GRAPH_FILE)
        if own:
            problem = f"has files that no pull is known to have written, such as {min(own)}"
        elif constants.HF_HUB_OFFLINE:
            problem = "is on a server where HF_HUB_OFFLINE is set"
        elif only is None and len(stored_ggufs(folder)) + bool(language_graph(folder)) > 1:
            # An app lists each as a model of its own, and whoever deletes one does not mean the others.
            return f"{name} holds several sets of weights. Delete its GGUF files one by one, each as {name}:TAG."
    return problem and f"{name} {problem}, so a pull could not bring it back. On the server, `ovms-py rm` deletes it."


def _has_default_graph(folder: Path) -> bool:
    if (graph := readable_graph(folder)) is None:
        return False
    with suppress(SetupError, OSError), tempfile.TemporaryDirectory() as scratch:
        default = default_graph(folder, graph.kind, graph.options["models_path"])
        write_graph(Path(scratch, GRAPH_FILE), default.kind, default.options)
        return Path(scratch, GRAPH_FILE).read_bytes() == (folder / GRAPH_FILE).read_bytes()
    return False
