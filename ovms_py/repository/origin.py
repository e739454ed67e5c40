"""The files of a model where it is published or was saved, and which of them we need."""

import hashlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath

from ovms_py.errors import SetupError
from ovms_py.model_files.layout import LANGUAGE_GRAPHS, first_gguf_part, gguf_parts_among
from ovms_py.model_files.sentence_modules import module_folders
from ovms_py.repository.export import lora

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")

# Configuration, tokenizers, templates and graphs.
_DESCRIPTIONS = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".pbtxt")
_DESCRIPTION_FOLDERS = (".", "additional_chat_templates")
_TOKENIZERS = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", ".model", ".tiktoken")


class Origin(ABC):
    name: str
    revision: str | None
    sizes: Mapping[str, int | None]

    @abstractmethod
    def fetch(self, names: Iterable[str], folder: Path) -> None: ...

    @abstractmethod
    def room_for(self, names: Iterable[str], folder: Path) -> int:
        """The bytes that fetching would still add to the folder."""

    @abstractmethod
    def start_of(self, name: str, size: int) -> bytes: ...

    @property
    def is_openvino(self) -> bool:
        return any(graph in self.sizes for graph in LANGUAGE_GRAPHS)

    @property
    def is_adapter(self) -> bool:
        return lora.CONFIG in self.sizes and not self._whole_weights()

    @property
    def has_pytorch_weights(self) -> bool:
        return bool(self._whole_weights())

    @property
    def has_tokenizer(self) -> bool:
        return bool(self._top_level("", _TOKENIZERS))

    def size_of(self, names: Iterable[str]) -> int:
        return sum(self.sizes[name] or 0 for name in names)

    def descriptions(self) -> list[str]:
        return [
            name
            for name in self.sizes
            if str(PurePosixPath(name).parent) in _DESCRIPTION_FOLDERS
            and (name.endswith(_DESCRIPTIONS) or name.upper().startswith(("LICENSE", "NOTICE")))
            and not name.startswith("consolidated")  # the index of a second copy of the weights
        ]

    def openvino_weights(self) -> list[str]:
        return self._top_level("openvino_", (".xml", ".bin"))

    def code(self) -> list[str]:
        return self._top_level("", (".py",))

    def pytorch_weights(self) -> list[str]:
        """One copy of the weights, where there are several formats."""
        adapter = [name for name in lora.WEIGHT_FILES if name in self.sizes][:1]
        if weights := adapter if self.is_adapter else self._whole_weights():
            return weights
        if ggufs := self._ggufs():
            raise SetupError(f"{self.name} holds GGUF files. Choose one with --gguf_filename: {ggufs}.")
        if self._top_level("consolidated", (".safetensors", ".pth")):
            raise SetupError(f"{self.name} has Mistral's own format only. Choose a copy in transformers' format.")
        raise SetupError(f"{self.name} holds no OpenVINO, GGUF or PyTorch weights.")

    def gguf_parts(self, first: str) -> list[str]:
        if first not in self.sizes or not first.endswith(".gguf"):
            raise SetupError(f"{self.name} has no GGUF file {first}. It has: {self._ggufs() or 'none'}.")
        if first != first_gguf_part(first):
            raise SetupError(f"Give --gguf_filename the first part: {first_gguf_part(first)}.")
        return gguf_parts_among(self.sizes, first)

    def _whole_weights(self) -> list[str]:
        return self._top_level("model", (".safetensors",)) or self._top_level("pytorch_model", (".bin",))

    def _top_level(self, prefix: str, suffixes: tuple[str, ...]) -> list[str]:
        return [name for name in self.sizes if "/" not in name and name.startswith(prefix) and name.endswith(suffixes)]

    def _ggufs(self) -> str:
        return ", ".join(name for name in self.sizes if name.endswith(".gguf"))


class Folder(Origin):
    """It is only read: the exporter works on copies of its small files, and on links to its PyTorch weights."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise SetupError(f"The folder {path} does not exist.")
        self.name, self._path = str(path), path
        folders = {*_DESCRIPTION_FOLDERS, *module_folders(path)}
        files = sorted(file for folder in folders for file in (path / folder).glob("[!.]*"))
        states = {file.relative_to(path).as_posix(): file.stat() for file in files if file.is_file()}
        self.sizes = {name: state.st_size for name, state in states.items()}
        self.last_change_ns = max((state.st_ctime_ns for state in states.values()), default=0)
        # Enough to notice most changes at a server's start, which must not read gigabytes.
        read = [name for name in states if name.endswith((".json", ".jinja", ".model", *WEIGHT_SUFFIXES))]
        written = [(name, states[name].st_size, states[name].st_mtime_ns) for name in read]
        self.stamp = hashlib.sha256(ascii(written).encode()).hexdigest()[:12]

    @cached_property
    def revision(self) -> str | None:  # type: ignore[override]  # it is computed only when asked for
        """A folder has no commits, so this is a digest of the content of the model's files."""
        digests = []
        for name in self.sizes:
            if name.endswith((*_DESCRIPTIONS, *WEIGHT_SUFFIXES, ".xml", ".py")):
                with (self._path / name).open("rb") as file:
                    digests.append((name, hashlib.file_digest(file, "sha256").hexdigest()))
        return hashlib.sha256(ascii(digests).encode()).hexdigest()[:12]

    def pytorch_weights(self) -> list[str]:
        weights = super().pytorch_weights()
        for name in weights:
            if self.start_of(name, 23) == b"version https://git-lfs":
                raise SetupError(f"{self._path / name} only points to its weights. Run `git lfs pull` there.")
        return weights

    def fetch(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if not (_is_pytorch(name) and _link(self._path / name, folder / name)):
                shutil.copyfile(self._path / name, folder / name)

    def room_for(self, names: Iterable[str], folder: Path) -> int:
        return self.size_of(name for name in names if not _is_pytorch(name))

    def start_of(self, name: str, size: int) -> bytes:
        with (self._path / name).open("rb") as file:
            return file.read(size)


def _is_pytorch(name: str) -> bool:
    """The weights in a module's folder are served as they are, so they need a copy."""
    return name.endswith((".safetensors", ".bin")) and not name.startswith("openvino_") and "/" not in name


def _link(original: Path, link: Path) -> bool:
    link.unlink(missing_ok=True)
    try:
        link.symlink_to(original)
    except OSError:  # Windows lets few users make links
        return False
    return True
