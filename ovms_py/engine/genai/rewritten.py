"""Where a rewritten copy of a model is kept. GenAI loads only from a folder, and making one takes a while."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import openvino
from filelock import FileLock

from ovms_py.engine.process import run_apart
from ovms_py.engine.snapshot import content_digest
from ovms_py.errors import SetupError

_WEIGHTS = ("openvino_*model.xml", "openvino_*model.bin")
_COMPANIONS = ("*.json", "*.jinja", "openvino_tokenizer.*", "openvino_detokenizer.*")


@dataclass(frozen=True)
class Recipe:
    name: str
    version: int  # raise it whenever the rewrite changes
    graphs: Callable[[Path], Mapping[str, openvino.Model]]  # the new ones, by file name, given the model's folder
    rewrites_weights: bool = True
    links_others: bool = True  # whether the model's other graphs belong to the copy too


class RewrittenCopy:
    """Inside the model's folder, so that it goes when the model does, or else under `cache_dir`."""

    def __init__(self, source: Path, recipe: Recipe, cache_dir: str | Path | None) -> None:
        digest = hashlib.sha256(bytes(source.resolve())).hexdigest()[:16]
        self._source, self._recipe = source, recipe
        self._home = Path(cache_dir, f"{digest}.{recipe.name}") if cache_dir else source / f".{recipe.name}"
        self.path = self._home / "model"
        self._stamp = self._home / "stamp.json"
        self._weights, self._companions = _matches(source, _WEIGHTS), _matches(source, _COMPANIONS)
        self._origin = content_digest([*self._weights, *self._companions])

    def is_current(self) -> bool:
        """Whether the copy is whole, and was made from the files that the model has now."""
        try:
            return self._stamp.read_text(encoding="utf-8") == self._expected_stamp()
        except (OSError, ValueError):
            return False

    def required(self) -> Path:
        """The copy of a model that cannot be served without it. Raises SetupError."""
        try:
            if not self.is_current():
                run_apart(self.write)
        except OSError as error:
            raise SetupError(
                f"the engine needs a changed copy of it, which could not be made in {self.path} ({error}). "
                "Give --cache_dir a folder with room for it."
            ) from None
        return self.path

    def write(self) -> None:
        """Rewrite the model and save it, unless another process has just done so. Raises OSError."""
        self._home.mkdir(parents=True, exist_ok=True)
        with FileLock(self._home / "lock"):
            if self.is_current():
                return
            shutil.rmtree(self.path, ignore_errors=True)
            try:
                self._fill()
            except BaseException:
                shutil.rmtree(self.path, ignore_errors=True)
                raise

    def _fill(self) -> None:
        self._stamp.unlink(missing_ok=True)
        self.path.mkdir()
        free = shutil.disk_usage(self.path).free
        if self._recipe.rewrites_weights and free < 2 * sum(file.stat().st_size for file in self._weights):
            raise OSError("the disk is nearly full")
        for file in self._companions:
            shutil.copyfile(file, self.path / file.name)
        for name, graph in self._recipe.graphs(self._source).items():
            try:
                openvino.save_model(graph, self.path / name, compress_to_fp16=False)
            except RuntimeError as error:
                raise OSError(str(error)) from error
        for file in self._weights if self._recipe.links_others else ():
            if not (link := self.path / file.name).exists():
                link.symlink_to(os.path.relpath(file.parent.resolve() / file.name, self.path.resolve()))
        self._stamp.write_text(self._expected_stamp(), encoding="utf-8")

    def _expected_stamp(self) -> str:
        sizes = {file.name: file.stat().st_size for file in self.path.glob("[!.]*")}
        stamp = {"recipe": self._recipe.version, "openvino": openvino.__version__, "origin": self._origin}
        return json.dumps(stamp | {"sizes": sizes}, sort_keys=True)


def _matches(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern))
