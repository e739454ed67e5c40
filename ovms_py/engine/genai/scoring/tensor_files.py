"""The tensors of a small PyTorch checkpoint, read without PyTorch."""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy
import safetensors
from numpy.typing import NDArray

from ovms_py.errors import SetupError

Tensor = NDArray[numpy.float32]

_ELEMENTS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_STORAGES = {"DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16"}


def read_tensors(path: Path) -> Mapping[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            stored = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
            return {name: _floats(each["data"], each["dtype"]).reshape(each["shape"]) for name, each in stored}
        views, storages = _from_zip(path) if zipfile.is_zipfile(path) else _from_stream(path)
        return {name: view.of(storages[view.key]) for name, view in views.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise SetupError(f"{path} cannot be read as weights ({error}). Take it again from its source.") from None


def _floats(data: bytes, element: str) -> Tensor:
    values = numpy.frombuffer(data, _ELEMENTS[element])
    if element == "BF16":  # the upper half of a float32
        return (values.astype(numpy.uint32) << 16).view(numpy.float32)
    return values.astype(numpy.float32)


class _View(NamedTuple):
    key: str  # of its storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, storage: Tensor) -> Tensor:
        """By indexing, which checks its bounds. A strided array over an empty buffer would read stray memory."""
        steps = (
            axis * stride for axis, stride in zip(numpy.indices(self.shape, sparse=True), self.strides, strict=True)
        )
        return storage[sum(steps, numpy.array(self.offset))]


class _Unpickler(pickle.Unpickler):
    """A pickle can name any function to be called. This one gets only stand-ins for what a state dict names."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.elements: dict[str, str] = {}  # by storage key

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda key, offset, shape, strides, *_: _View(key, offset, shape, strides)
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise pickle.UnpicklingError(f"it holds {module}.{name}, which is no tensor")

    def persistent_load(self, storage: Any) -> str:
        _, element, key, *_ = storage
        self.elements[key] = element
        return str(key)


def _from_zip(path: Path) -> tuple[dict[str, _View], dict[str, Tensor]]:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        views = (reader := _Unpickler(io.BytesIO(archive.read(f"{root}/data.pkl")))).load()
        return views, {key: _floats(archive.read(f"{root}/data/{key}"), kind) for key, kind in reader.elements.items()}


def _from_stream(path: Path) -> tuple[dict[str, _View], dict[str, Tensor]]:
    """As PyTorch wrote before 1.6: three pickles of header, the tensors, the storages' keys, and then their data."""
    file, storages = io.BytesIO(path.read_bytes()), {}
    for _ in range(3):
        _Unpickler(file).load()
    views = (reader := _Unpickler(file)).load()
    for key in _Unpickler(file).load():
        element, count = reader.elements[key], int.from_bytes(file.read(8), "little")
        storages[key] = _floats(file.read(count * numpy.dtype(_ELEMENTS[element]).itemsize), element)
    return views, storages
