"""Where the rewritten copies of a model are kept, and when one is made again."""

import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import openvino
from filelock import FileLock

from ovms_py.engine.process import run_in_subprocess
from ovms_py.errors import SetupError
from ovms_py.model_files.code_page import path_for_genai
from ovms_py.model_files.filesystem import discard, link_or_copy, retry
from ovms_py.model_files.folder import ModelFolder
from ovms_py.user_cache import user_cache

logger = logging.getLogger(__name__)

_GRAPHS = ("openvino_*model.xml", "openvino_*model.bin")
_COMPANIONS = ("*.json", "openvino_tokenizer.*", "openvino_detokenizer.*")


@dataclass(frozen=True)
class Rewrite:
    name: str
    version: int  # raise it whenever the rewrite changes
    purpose: str  # for people
    graphs: Callable[[ModelFolder], Mapping[str, openvino.Model | bytes]]  # by file name; XML alone keeps the weights
    copies_weights: bool = True
    links_other_graphs: bool = True  # whether the model's other graphs belong to the copy too
    optional: bool = False  # the model can be served without it


class RewriteStore:
    """Copies lie inside the model's folder, so that they go when the model does, or else under `cache_dir`."""

    def __init__(self, model: ModelFolder, cache_dir: str | None) -> None:
        self._model, self._cache_dir = model, cache_dir or model.cache_dir

    def has(self, rewrites: Sequence[Rewrite]) -> bool:
        return all(copy.is_current() for copy in self._copies(rewrites))

    def provide(self, rewrites: Sequence[Rewrite]) -> Path:
        """The path to give the engine, of the model with each rewrite applied in turn. Raises SetupError."""
        return path_for_genai(self._apply(rewrites))

    def _apply(self, rewrites: Sequence[Rewrite]) -> Path:
        path, origin = self._model.path, self._model.digest
        for rewrite in rewrites:
            copy = _Copy(path, origin, rewrite, self._cache_dir)
            try:
                path, origin = _ensure_somewhere(copy), copy.origin
            except OSError as error:
                problem = f"could not be made in {copy.path} ({error}). Give --cache_dir a folder with room for it."
                if not rewrite.optional:
                    raise SetupError(f"the engine needs a changed copy of it, which {problem}") from None
                lack = (
                    "will run more slowly than it could: its faster" if rewrite.copies_weights else "lacks a hook: its"
                )
                logger.warning("%s %s copy %s", path, lack, problem)
        return path

    def _copies(self, rewrites: Sequence[Rewrite]) -> Iterator["_Copy"]:
        source, origin = self._model.path, self._model.digest
        for rewrite in rewrites:
            yield (copy := _Copy(source, origin, rewrite, self._cache_dir))
            source, origin = copy.path, copy.origin


def _ensure_somewhere(copy: "_Copy") -> Path:
    try:
        return copy.ensure()
    except OSError:
        if copy.rewrite.copies_weights:
            raise
    # So a read-only model works. Without links this may copy weights, so it is kept for the next load.
    with suppress(OSError):
        return copy.under(str(user_cache() / "rewritten")).ensure()
    return copy.under(_scratch().name).ensure()


class _Copy:
    def __init__(self, source: Path, origin: str, rewrite: Rewrite, cache_dir: str | None) -> None:
        """`origin` stands for the content of `source`."""
        self._source, self._source_origin, self.rewrite = source, origin, rewrite
        place = hashlib.sha256(bytes(source.resolve())).hexdigest()[:16]
        self._home = Path(cache_dir, f".{place}.{rewrite.name}") if cache_dir else source / f".{rewrite.name}"
        self._stamp = self._home / "stamp.json"
        self.origin = f"{origin} {rewrite.name} {rewrite.version} {openvino.__version__}"

    @property
    def path(self) -> Path:
        return self._folder(max(self._numbers(), default=0))

    def under(self, cache_dir: str) -> "_Copy":
        return _Copy(self._source, self._source_origin, self.rewrite, cache_dir)

    def is_current(self) -> bool:
        """Whether the copy is whole, and was made from the files that the model has now."""
        try:
            return self._stamp.read_text(encoding="utf-8") == self._expected_stamp()
        except (OSError, ValueError):
            return False

    def ensure(self) -> Path:
        """Raises OSError."""
        if not self.is_current():
            # Weights that were rewritten here would leave a heap that swells the worker by up to a gigabyte.
            run_in_subprocess(self.write) if self.rewrite.copies_weights else self.write()
        return self.path

    def write(self) -> None:
        """Unless another process has just done so."""
        self._home.mkdir(parents=True, exist_ok=True)
        with FileLock(self._home / "lock"):
            if self.is_current():
                return
            retry(lambda: self._stamp.unlink(missing_ok=True))
            for number in self._numbers():
                discard(self._folder(number), seconds=0)
            self._folder(max(self._numbers(), default=-1) + 1).mkdir()
            try:
                self._fill()
            except BaseException:
                discard(self.path)
                raise

    def _folder(self, number: int) -> Path:
        """Windows does not delete a copy that a worker still uses, so the next one gets a higher number."""
        return self._home / f"model{number or ''}"

    def _numbers(self) -> list[int]:
        suffixes = (folder.name.removeprefix("model") or "0" for folder in self._home.glob("model*"))
        return [int(suffix) for suffix in suffixes if suffix.isdecimal()]

    def _fill(self) -> None:
        source = ModelFolder(self._source)
        if self.rewrite.copies_weights and shutil.disk_usage(self.path).free < 2 * source.weights_bytes:
            raise OSError("the disk is nearly full")
        if self.rewrite.optional and not (self.rewrite.copies_weights or self._can_link(source)):
            raise OSError("no link from there can reach the weights")
        for file in _matches(self._source, _COMPANIONS):
            shutil.copyfile(file, self.path / file.name)
        for name, graph in self.rewrite.graphs(source).items():
            if isinstance(graph, bytes):
                (self.path / name).parent.mkdir(exist_ok=True)
                (self.path / name).write_bytes(graph)
                continue
            try:
                openvino.save_model(graph, self.path / name, compress_to_fp16=False)
            except RuntimeError as error:
                raise OSError(str(error)) from error
        for file in _matches(self._source, _GRAPHS) if self.rewrite.links_other_graphs else ():
            if not (link := self.path / file.name).exists():
                link_or_copy(file, link)
        self._stamp.write_text(self._expected_stamp(), encoding="utf-8")

    def _can_link(self, source: ModelFolder) -> bool:
        """Tried on a small file, since one that cannot be linked is copied."""
        assert source.graph_file
        link_or_copy(source.graph_file, link := self.path / ".link")
        is_linked = link.samefile(source.graph_file)
        link.unlink()
        return is_linked

    def _expected_stamp(self) -> str:
        sizes = {file.name: file.stat().st_size for file in self.path.glob("[!.]*")}
        stamp: dict[str, object] = {"origin": self.origin, "sizes": sizes}
        if not self.rewrite.copies_weights:  # copying the model's folder can turn a link into a second set of weights
            originals = (file for file in _matches(self._source, _GRAPHS) if file.name in sizes)
            stamp["links"] = [file.name for file in originals if file.samefile(self.path / file.name)]
        return json.dumps(stamp, sort_keys=True)


def _matches(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern))


@cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="ovms-py-", ignore_cleanup_errors=True)
