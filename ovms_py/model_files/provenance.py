"""Where a pulled model came from, and how its conversion compared with that source."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from ovms_py.errors import SetupError
from ovms_py.model_files.text import read_json

_FILE = "provenance.json"


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["passed", "failed", "not run"]
    detail: str


@dataclass(frozen=True)
class Quantisation:
    """What the flags asked of a conversion."""

    weight_format: str | None
    extra_arguments: Sequence[str]
    for_npu: bool


@dataclass(frozen=True)
class Provenance:
    """The content of provenance.json. A new field needs a default, so that stored records still read."""

    source: str  # a name on the hub, or a folder's absolute path
    revision: str | None
    checks: Sequence[Check] = ()  # none for a model that was downloaded ready-made
    pinned: str | None = None  # the revision, as it was asked for
    base: str | None = None  # what an adapter was merged into
    quantisation: Quantisation | None = None
    # The SHA-256 of each pulled file, by its path in the folder. Older records have top-level names, mostly with None.
    files: Mapping[str, str | None] | None = field(default=None, compare=False)
    stamp: str | None = None  # of a source folder's sizes and dates. Older records have it as their revision
    vocoder: str | None = None  # SpeechT5's, as --vocoder takes it

    @property
    def is_local(self) -> bool:
        return Path(self.source).is_absolute()


def record_path(model: Path) -> Path:
    """A folder can hold several GGUF files, each from another revision."""
    return model.with_name(f"{model.name}.{_FILE}") if model.suffix == ".gguf" and not model.is_dir() else model / _FILE


def write_provenance(model: Path, provenance: Provenance) -> None:
    record_path(model).write_text(json.dumps(asdict(provenance), indent=2) + "\n", encoding="utf-8")


def read_provenance(model: Path) -> Provenance | None:
    """Serving does not depend on the record, so one that cannot be read counts as none."""
    try:
        record = read_json(record_path(model))
        # Every release writes "checks". Without it the file is another program's, which a pull must not replace.
        return TypeAdapter(Provenance).validate_python(record) if "checks" in record else None
    except (SetupError, OSError, ValidationError):
        return None
