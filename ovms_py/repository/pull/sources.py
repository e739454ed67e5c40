"""Where a pull reads from. A `Source` is what --source_model names, and `SourceFiles` lists and fetches its files."""

import hashlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from ovms_py.errors import SetupError
from ovms_py.kinds import Kind
from ovms_py.model_files.filesystem import link_or_copy
from ovms_py.model_files.layout import (
    LANGUAGE_GRAPHS,
    PYTORCH_WEIGHTS,
    TOKENIZER_GRAPH,
    first_gguf_part,
    gguf_models,
    gguf_parts_among,
    is_gguf,
    language_graph,
    pick_gguf,
    stored_ggufs,
)
from ovms_py.model_files.provenance import read_provenance
from ovms_py.model_files.sentence_modules import module_folders
from ovms_py.repository.export.conversion import ONNX_GRAPH, ExportSettings
from ovms_py.repository.export.source import lora
from ovms_py.repository.paths import is_plain_text, stays_inside
from ovms_py.repository.versions import current_version, has_versions, model_name

NEWEST = "main"  # asking for this revision lifts a pin
_USUAL_WEIGHTS, _KOKORO_WEIGHTS = (".safetensors", ".bin", ".gguf"), (".pth", ".pt", ".onnx")
WEIGHT_SUFFIXES = (*_USUAL_WEIGHTS, *_KOKORO_WEIGHTS)

_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".pbtxt")
_SMALL_FILE_FOLDERS = (".", "additional_chat_templates")
_TOKENIZERS = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", ".model", ".tiktoken")


class NoSuchModel(SetupError):
    """The hub has no model of this name, or keeps it private."""


@dataclass(frozen=True)
class Source:
    """A model on the hub or in a folder on this machine, and how to store it."""

    name: str  # in the repository, and on the hub unless it comes from a folder
    kind: Kind | None = None
    gguf_filename: str | None = None
    export: ExportSettings = field(default_factory=ExportSettings)
    revision: str | None = None  # a commit, a tag or a branch
    folder: Path | None = None
    gguf_tag: str | None = None  # of ORG/NAME:TAG, which picks a GGUF file unless one is named

    def __post_init__(self) -> None:
        if not (self.folder or _is_hub_name(self.name)):
            raise SetupError(f"{self.name!r} is not a hub name such as ORG/NAME, a hub URL or a folder.")
        if not is_stored_name(self.name):
            raise SetupError(f"{self.name!r} cannot name a model in the repository. Choose a --model_name.")
        if self.gguf_filename and not stays_inside(self.gguf_filename):
            raise SetupError(f"--gguf_filename {self.gguf_filename} must be a file inside {self.name}.")

    @property
    def location(self) -> str:
        """As provenance.json records it."""
        return str(self.folder or self.name)

    @property
    def served_name(self) -> str:
        """All tags share the folder of `name`: a path on Windows cannot have a colon."""
        return f"{self.name}:{self.gguf_tag}" if self.gguf_tag else self.name


def stored_gguf(source: Source, folder: Path) -> str | None:
    """The file that the source names, or else the one in its folder that its tag picks."""
    if source.gguf_filename or not source.gguf_tag:
        return source.gguf_filename
    return pick_gguf(stored_ggufs(folder), source.gguf_tag)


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
        hint = f"Serve it with --model_path {written}." if is_gguf(folder) else f"Give {folder.parent}."
        raise SetupError(f"--source_model takes a folder, and {written} is a file. {hint}")
    name = name or model_name(folder)
    if folder.resolve().is_relative_to((repository / name).resolve()):
        name += "-ov"  # the source lies just where its conversion would go
    return Source(name, folder=folder.resolve())


def on_hub(written: str) -> Source:
    if _is_url(written):
        return _from_url(written)
    name, pins, revision = written.partition("@")
    if pins and not revision:
        raise SetupError(f"{written} lacks a revision after the @: a commit, a tag or a branch.")
    return replace(_tagged(name.removesuffix("/") if name.count("/") == 2 else name), revision=revision or None)


def _tagged(written: str) -> Source:
    name, has_tag, tag = written.partition(":")
    if has_tag and not _is_hub_word(tag):
        raise SetupError(f"{written!r} is not a hub name such as ORG/NAME or ORG/NAME:Q4_K_M, a hub URL or a folder.")
    return Source(name, gguf_tag=None if tag.lower() in ("", "latest") else tag)


def _is_url(written: str) -> bool:
    return "://" in written or written.partition("/")[0].lower() in _HUB_HOSTS


def _means_folder(written: str, repository: Path) -> bool:
    """ORG/NAME is also a relative path. A folder with weights wins, unless the hub's model was pulled before."""
    if _is_url(written):
        return False
    path = Path(written)
    if path.is_absolute() or written.startswith((".", "~")):
        return True
    if not _is_hub_name(written.partition("@")[0].removesuffix("/")):
        return os.path.exists(path)  # noqa: PTH110 (Path's raises for a name that is too long)
    record = read_provenance(repository / path)
    if language_graph(repository / path) and not (record and record.is_local):
        return False
    return has_versions(path) or any(any(path.glob(pattern)) for pattern in PYTORCH_WEIGHTS)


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
    source = _tagged("/".join(parts[:2]).removesuffix(".git"))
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


class SourceFiles(ABC):
    """The files of one revision of a source, and which of them a pull needs."""

    name: str
    revision: str | None
    sizes: Mapping[str, int | None]  # of every file, by its relative path

    @abstractmethod
    def fetch(self, names: Iterable[str], folder: Path) -> None: ...

    @abstractmethod
    def bytes_to_fetch(self, names: Iterable[str], folder: Path) -> int:
        """How much `fetch` would still add to the folder."""

    @abstractmethod
    def start_of(self, name: str, size: int) -> bytes: ...

    @property
    def is_openvino(self) -> bool:
        return any(graph in self.sizes for graph in LANGUAGE_GRAPHS)

    @property
    def is_adapter(self) -> bool:
        return lora.CONFIG in self.sizes and not self._full_weights()

    @property
    def has_pytorch_weights(self) -> bool:
        return bool(self._full_weights())

    @property
    def has_tokenizer(self) -> bool:
        return bool(self._top_level("", _TOKENIZERS))

    @property
    def has_servable_tokenizer(self) -> bool:
        """Without a conversion."""
        return "tokenizer.json" in self.sizes or TOKENIZER_GRAPH in self.sizes

    def size_of(self, names: Iterable[str]) -> int:
        return sum(self.sizes[name] or 0 for name in names)

    def small_files(self) -> list[str]:
        """Configuration, tokenizers, templates, graph.pbtxt and licences."""
        return [
            name
            for name in self.sizes
            if str(PurePosixPath(name).parent) in _SMALL_FILE_FOLDERS
            and (name.endswith(_SMALL_FILES) or name.upper().startswith(("LICENSE", "NOTICE")))
            and not name.startswith("consolidated")  # the index of a second copy of the weights
        ]

    def openvino_weights(self) -> list[str]:
        return self._top_level("openvino_", (".xml", ".bin"))

    def code(self) -> list[str]:
        return self._top_level("", (".py",))

    def pytorch_weights(self) -> list[str]:
        """One copy of the weights, where there are several formats."""
        adapter = [name for name in lora.WEIGHT_FILES if name in self.sizes][:1]
        if weights := adapter if self.is_adapter else self._full_weights():
            return weights
        if self._top_level("consolidated", (".safetensors", ".pth")):
            raise SetupError(f"{self.name} has Mistral's own format only. Choose a copy in transformers' format.")
        raise SetupError(f"{self.name} holds no OpenVINO, GGUF or PyTorch weights.")

    def kokoro_weights(self) -> list[str]:
        """If it is a Kokoro, which only its config.json tells."""
        return self._top_level("", (".pth",))[:1] or [name for name in self.sizes if name == ONNX_GRAPH]

    def pick_gguf(self, tag: str | None) -> str | None:
        """Without a tag, only from a source that has no other weights."""
        if not tag and (self.is_openvino or self.is_adapter or self.has_pytorch_weights):
            return None
        if not (picked := pick_gguf(self.sizes, tag)) and tag:
            others = f"It has: {self._ggufs()}." if self._ggufs() else f"It has no GGUF file, so leave out :{tag}."
            raise SetupError(f"{self.name} has no GGUF file for the tag {tag}. {others}")
        return picked

    def gguf_parts(self, first: str) -> list[str]:
        if first not in self.sizes or not first.endswith(".gguf"):
            raise SetupError(f"{self.name} has no GGUF file {first}. It has: {self._ggufs() or 'none'}.")
        if first != first_gguf_part(first):
            raise SetupError(f"Give --gguf_filename the first part: {first_gguf_part(first)}.")
        return gguf_parts_among(self.sizes, first)

    def _full_weights(self) -> list[str]:
        if "model.safetensors" in self.sizes:  # the larger Whispers also have model.fp32.safetensors, or shards of it
            return ["model.safetensors"]
        return self._top_level("model", (".safetensors",)) or self._top_level("pytorch_model", (".bin",))

    def _top_level(self, prefix: str, suffixes: tuple[str, ...]) -> list[str]:
        return [name for name in self.sizes if "/" not in name and name.startswith(prefix) and name.endswith(suffixes)]

    def _ggufs(self) -> str:
        return ", ".join(gguf_models(self.sizes))


class FolderFiles(SourceFiles):
    """The folder is only read: the exporter works on copies of its small files, and on links to its PyTorch weights."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise SetupError(f"The folder {path} does not exist.")
        self.name = str(path)
        self._path = path = current_version(path)
        speaks = (path / "voices").is_dir()
        # In another model's folder, files with Kokoro's suffixes are a trainer's state.
        self._weight_suffixes = WEIGHT_SUFFIXES if speaks else _USUAL_WEIGHTS
        folders = {*_SMALL_FILE_FOLDERS, *module_folders(path), *(("voices", "data", "onnx") if speaks else ())}
        files = sorted(file for folder in folders for file in (path / folder).glob("[!.]*"))
        states = {file.relative_to(path).as_posix(): file.stat() for file in files if file.is_file()}
        self.sizes = {name: state.st_size for name, state in states.items()}
        self.last_change_ns = max((state.st_ctime_ns for state in states.values()), default=0)
        # Enough to notice most changes at a server's start, which must not read gigabytes.
        read = [name for name in states if name.endswith((".json", ".jinja", ".model", *self._weight_suffixes))]
        written = [(name, states[name].st_size, states[name].st_mtime_ns) for name in read]
        self.stamp = hashlib.sha256(ascii(written).encode()).hexdigest()[:12]

    @cached_property
    def revision(self) -> str | None:  # type: ignore[override]  # it is computed only when asked for
        """A folder has no commits, so this is a digest of the content of the model's files."""
        digests = []
        for name in self.sizes:
            if name.endswith((*_SMALL_FILES, *self._weight_suffixes, ".xml", ".py")):
                with (self._path / name).open("rb") as file:
                    digests.append((name, hashlib.file_digest(file, "sha256").hexdigest()))
        return hashlib.sha256(ascii(digests).encode()).hexdigest()[:12]

    def pytorch_weights(self) -> list[str]:
        return self._refuse_pointers(super().pytorch_weights())

    def kokoro_weights(self) -> list[str]:
        return self._refuse_pointers(super().kokoro_weights())

    def _refuse_pointers(self, weights: list[str]) -> list[str]:
        for name in weights:
            if self.start_of(name, 23) == b"version https://git-lfs":
                raise SetupError(f"{self._path / name} only points to its weights. Run `git lfs pull` there.")
        return weights

    def fetch(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            put = link_or_copy if _is_only_read_by_export(name) else shutil.copyfile
            put(self._path / name, folder / name)

    def bytes_to_fetch(self, names: Iterable[str], folder: Path) -> int:
        return self.size_of(name for name in names if not _is_only_read_by_export(name))

    def start_of(self, name: str, size: int) -> bytes:
        with (self._path / name).open("rb") as file:
            return file.read(size)


def _is_only_read_by_export(name: str) -> bool:
    """True for the source's weights, except a sentence-transformers module's, which are served as they are."""
    is_pytorch = name.endswith((".safetensors", ".bin", ".pth")) and not name.startswith("openvino_")
    return (is_pytorch and "/" not in name) or name == ONNX_GRAPH
