"""Where a pulled model came from, and how its conversion compared with that source."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from ovms_py.errors import SetupError
from ovms_py.text_files import read_json

_FILE = "provenance.json"


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["passed", "failed", "not run"]
    detail: str


@dataclass(frozen=True)
class Provenance:
    source: str
    revision: str | None
    checks: Sequence[Check] = ()  # none for a model that was downloaded ready-made


def record_path(model: Path) -> Path:
    """A folder can hold several GGUF files, each from another revision."""
    return model.with_name(f"{model.name}.{_FILE}") if model.suffix == ".gguf" and not model.is_dir() else model / _FILE


def write_provenance(model: Path, provenance: Provenance) -> None:
    record_path(model).write_text(json.dumps(asdict(provenance), indent=2) + "\n", encoding="utf-8")


def read_provenance(model: Path) -> Provenance | None:
    """Serving does not depend on the record, so one that cannot be read counts as none."""
    try:
        record = read_json(record_path(model))
        checks = [Check(str(check["name"]), check["outcome"], str(check["detail"])) for check in record["checks"]]
        return Provenance(str(record["source"]), record["revision"], checks)
    except (SetupError, KeyError, TypeError):
        return None
