"""What --source_model names: a model on the hub, by name or by URL, or a folder on this machine."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ovms_py.errors import SetupError
from ovms_py.kinds import Kind
from ovms_py.model_files.layout import language_graph
from ovms_py.model_files.provenance import read_provenance
from ovms_py.repository.export.stages import ExportSettings
from ovms_py.repository.paths import is_plain_text, stays_inside

NEWEST = "main"  # the revision that is no pin
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_PYTORCH_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


@dataclass(frozen=True)
class Source:
    name: str  # in the repository, and on the hub unless it comes from a folder
    kind: Kind | None = None
    gguf_filename: str | None = None
    export: ExportSettings = field(default_factory=ExportSettings)
    revision: str | None = None  # a commit, a tag or a branch
    folder: Path | None = None

    def __post_init__(self) -> None:
        if not (self.folder or _is_hub_name(self.name)):
            raise SetupError(f"{self.name!r} is not a hub name such as ORG/NAME, a hub URL or a folder.")
        if not is_stored_name(self.name):
            raise SetupError(f"{self.name!r} cannot name a model in the repository. Choose a --model_name.")
        if self.gguf_filename and not stays_inside(self.gguf_filename):
            raise SetupError(f"--gguf_filename {self.gguf_filename} must be a file inside {self.name}.")

    @property
    def origin(self) -> str:
        return str(self.folder or self.name)


def is_stored_name(name: str) -> bool:
    """Whether it leads to a folder inside the repository that is not hidden."""
    parts = name.replace("\\", "/").split("/")
    return is_plain_text(name) and stays_inside(name) and all(part and part[0] != "." for part in parts)


def find_source(written: str, repository: Path, name: str | None = None) -> Source:
    """`name` is what a folder's conversion is stored as. A model from the hub is stored under its own name."""
    if not _means_folder(written, repository):
        return on_hub(written)
    folder = Path(os.path.normpath(Path(os.path.expanduser(written)).absolute()))  # noqa: PTH111 (Path's raises)
    if folder.is_file():
        hint = f"Serve it with --model_path {written}." if folder.suffix == ".gguf" else f"Give {folder.parent}."
        raise SetupError(f"--source_model takes a folder, and {written} is a file. {hint}")
    name = name or folder.name
    if folder.resolve().is_relative_to((repository / name).resolve()):
        name += "-ov"  # the source lies just where its conversion would go
    return Source(name, folder=folder.resolve())


def on_hub(written: str) -> Source:
    if "://" in written or written.partition("/")[0].lower() in _HUB_HOSTS:
        return _from_url(written)
    name, pins, revision = written.partition("@")
    if pins and not revision:
        raise SetupError(f"{written} lacks a revision after the @: a commit, a tag or a branch.")
    return Source(name.removesuffix("/") if name.count("/") == 2 else name, revision=revision or None)


def _means_folder(written: str, repository: Path) -> bool:
    """ORG/NAME may be a relative path too. It is the folder if that has weights, and the hub's was not pulled."""
    if "://" in written or written.partition("/")[0].lower() in _HUB_HOSTS:
        return False
    path = Path(written)
    if path.is_absolute() or written.startswith((".", "~")):
        return True
    if not _is_hub_name(written.partition("@")[0].removesuffix("/")):
        return os.path.exists(path)  # noqa: PTH110 (Path's raises for a name that is too long)
    record = read_provenance(repository / path)
    if language_graph(repository / path) and not (record and record.is_local):
        return False
    return any(any(path.glob(pattern)) for pattern in _PYTORCH_WEIGHTS)


def _from_url(written: str) -> Source:
    """The address of a model's page, of one of its revisions, or of one of its files."""
    if written.startswith("hf://"):
        return on_hub(written.removeprefix("hf://"))
    try:
        url = urlsplit(written if "://" in written else f"https://{written}")
        mirror = urlsplit(os.environ.get("HF_ENDPOINT", ""))
    except ValueError as error:
        raise SetupError(f"{written} is not a URL: {error}.") from None
    if url.netloc and url.netloc == mirror.netloc:
        path = url.path.removeprefix(mirror.path.rstrip("/"))
    elif url.hostname in _HUB_HOSTS:
        path = url.path
    else:
        raise SetupError(f"{url.hostname or written} is not the model hub. For another hub, set HF_ENDPOINT to it.")
    parts = [unquote(part) for part in path.split("/") if part]
    if not parts or parts[0] in ("datasets", "spaces", "collections", "models"):
        raise SetupError(f"{written} is not the page of a model.")
    source = Source("/".join(parts[:2]).removesuffix(".git"))
    match parts[2:]:
        case ["tree" | "blob" | "resolve" | "commit", revision, *file]:
            gguf = "/".join(file) if file and file[-1].endswith(".gguf") else None
            return replace(source, revision=None if revision == NEWEST else revision, gguf_filename=gguf)
    return source


def _is_hub_name(name: str) -> bool:
    parts = name.split("/")
    return len(parts) <= 2 and all(map(_is_hub_word, parts))


def _is_hub_word(word: str) -> bool:
    plain = word.replace("-", "").replace("_", "").replace(".", "")
    return plain.isascii() and plain.isalnum() and not word.startswith((".", "-"))
