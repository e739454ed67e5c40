"""Where a model's copy with 8-bit activations is kept. GenAI loads only from a folder, and making one takes a while."""

import hashlib
import json
import shutil
from pathlib import Path

import openvino
from filelock import FileLock

from ovms_py.engine.genai import int8_activations

_NAME = ".int8-activations"
_RECIPE = 4  # raise it whenever the rewrite changes
_MODEL = ("openvino_model.xml", "openvino_model.bin")
_COMPANIONS = ("*.json", "*.jinja", "openvino_tokenizer.*", "openvino_detokenizer.*")


class RewrittenCopy:
    """Inside the model's folder, so that it goes when the model does, or else under `cache_dir`."""

    def __init__(self, source: Path, cache_dir: str | None) -> None:
        digest = hashlib.sha256(bytes(source.resolve())).hexdigest()[:16]
        self._source = source
        self._home = Path(cache_dir, f"{digest}{_NAME}") if cache_dir else source / _NAME
        self.path = self._home / "model"
        self._stamp = self._home / "stamp.json"
        self._companions = sorted(file for pattern in _COMPANIONS for file in source.glob(pattern))
        self._origin = _describe([*(source / name for name in _MODEL), *self._companions])

    def is_current(self) -> bool:
        """Whether the copy is whole, and was made from the files that the model has now."""
        try:
            return self._stamp.read_text(encoding="utf-8") == self._expected_stamp()
        except (OSError, ValueError):
            return False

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
        if shutil.disk_usage(self.path).free < 2 * sum(size for size, _ in self._origin.values()):
            raise OSError("the disk is nearly full")
        for file in self._companions:
            shutil.copyfile(file, self.path / file.name)
        graph = openvino.Core().read_model(self._source / _MODEL[0])
        int8_activations.rewrite(graph)
        try:
            openvino.save_model(graph, self.path / _MODEL[0], compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(str(error)) from error
        self._stamp.write_text(self._expected_stamp(), encoding="utf-8")

    def _expected_stamp(self) -> str:
        sizes = {file.name: file.stat().st_size for file in self.path.iterdir()}
        stamp = {"recipe": _RECIPE, "openvino": openvino.__version__, "origin": self._origin, "sizes": sizes}
        return json.dumps(stamp, sort_keys=True)


def _describe(files: list[Path]) -> dict[str, tuple[int, int]]:
    return {file.name: ((status := file.stat()).st_size, status.st_mtime_ns) for file in files}
