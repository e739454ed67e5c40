"""What a stored model is, as its files tell without loading it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.gguf_metadata import read_metadata
from ovms_py.provenance import read_provenance
from ovms_py.text_files import read_json
from ovms_py.weights import weight_format

# By general.file_type.
_GGUF_TYPES = {0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S"}
_GGUF_TYPES |= {12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K"}
_GGUF_TYPES |= {32: "BF16"}


@dataclass(frozen=True)
class Stored:
    """What the files do not tell is None."""

    size: int  # bytes
    precision: str | None  # of most weights: as --weight-format names it, or as GGUF does
    architecture: str | None  # model_type, or GGUF's general.architecture
    source: str | None
    revision: str | None
    pinned: str | None


def describe(model: Path) -> Stored:
    """`model` is a folder or a GGUF file. This reads files, and never raises."""
    size, precision, architecture = 0, None, None
    with suppress(OSError, SetupError):
        size = sum(file.stat().st_size for file in _files(model))
        if model.is_file():
            precision, architecture = _gguf_facts(model, model.stat().st_mtime_ns)
        else:
            precision = weight_format(model)
            architecture = str(read_json(model / "config.json").get("model_type") or "") or None
    record = read_provenance(model)
    origin = (record.source, record.revision, record.pinned) if record else (None, None, None)
    return Stored(size, precision, architecture, *origin)


def _files(model: Path) -> list[Path]:
    if model.is_dir():
        return [file for file in model.iterdir() if file.is_file()]
    stem, split, total = model.name.rpartition("-00001-of-")
    parts = re.compile(rf"{re.escape(stem)}-\d+-of-{re.escape(total)}")
    return [file for file in model.parent.iterdir() if parts.fullmatch(file.name)] if split else [model]


@lru_cache
def _gguf_facts(path: Path, written: int) -> tuple[str | None, str | None]:
    metadata = read_metadata(path)
    file_type = metadata.get("general.file_type")
    precision = _GGUF_TYPES.get(file_type) if isinstance(file_type, int) else None
    return precision, str(metadata.get("general.architecture") or "") or None
