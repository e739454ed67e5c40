"""config.json, in which OVMS lists the models to serve."""

import difflib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, StrictBool, ValidationError, field_validator, model_validator

from ovms_py.errors import SetupError
from ovms_py.model_files.text import read_text
from ovms_py.repository.paths import escape_network_paths, is_plain_text, locate, write_atomically

CONFIG_FILE = "config.json"

_MODELS, _GRAPHS = "model_config_list", "mediapipe_config_list"
# By the type of pydantic's error, whose own message speaks of Python's types.
_PROBLEMS = {
    "missing": "is missing",
    "model_type": "must be an object",
    "list_type": "must be a list",
    "string_type": "must be a string",
    "bool_type": "must be true or false",
}
# JSON reads the backslashes of a pasted Windows path, such as models\bert, as control characters.
_UNESCAPE = str.maketrans({"\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})
_MAX_BARE_BACKSLASHES = 2000
_TYPO_SIMILARITY = 0.8  # so that OVMS's other keys, such as pipeline_config_list, are not taken for typos of ours


class _Object(BaseModel, extra="allow"):
    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}

    def unknown_keys(self, owner: str, advice: str = "") -> list[str]:
        """A warning for each key that looks like a typo, and one for all the others."""
        warnings, others = [], []
        for key in self.model_extra or ():
            if close := difflib.get_close_matches(key.lower(), type(self).model_fields, 1, _TYPO_SIMILARITY):
                warnings.append(f"{key} of {owner} has no effect. Did you mean {close[0]}?")
            else:
                others.append(key)
        return warnings + ([f"{', '.join(others)} of {owner} has no effect. {advice}".rstrip()] if others else [])


class Entry(_Object):
    name: str
    base_path: str = ""
    graph_path: str = ""
    model_version_policy: Any = None  # read with the model, so that a wrong one does not stop the others

    @field_validator("name")
    @classmethod
    def _printable(cls, name: str) -> str:
        if not is_plain_text(name):
            raise ValueError(f"must be printable text, not {name!r}")
        return name

    def folder(self, config_path: Path) -> Path:
        return locate(self.base_path or self.name, config_path.parent)

    @property
    def warnings(self) -> list[str]:
        advice = "A model's folder is its base_path, and --configure stores its settings in its graph.pbtxt."
        return self.unknown_keys(self.name, advice)


class _WrappedEntry(_Object):
    config: Entry


class _Metrics(_Object):
    enable: StrictBool = False
    metrics_list: list[str] = []


class _Monitoring(_Object):
    metrics: _Metrics = _Metrics()


class Config(_Object):
    model_config_list: list[_WrappedEntry] = []
    mediapipe_config_list: list[Entry] = []
    monitoring: _Monitoring = _Monitoring()

    @property
    def entries(self) -> list[Entry]:
        return [wrapped.config for wrapped in self.model_config_list] + self.mediapipe_config_list

    @property
    def warnings(self) -> list[str]:
        """About the keys outside the entries."""
        warnings = self.unknown_keys("the top level") + self.monitoring.unknown_keys("monitoring")
        warnings += self.monitoring.metrics.unknown_keys("monitoring.metrics")
        for index, wrapped in enumerate(self.model_config_list):
            warnings += wrapped.unknown_keys(f"{_MODELS}[{index}]", 'A model\'s keys belong inside "config".')
        return warnings


def read_config(path: Path) -> Config:
    return _validate(path, _load(path))


def add_model(path: Path, name: str, base_path: str) -> None:
    with _editing(path) as (document, names):
        if name in names:
            raise SetupError(f"{path} already lists {name}. Take it out with --remove_from_config first.")
        document[_MODELS].append({"config": {"name": name, "base_path": base_path}})


def remove_model(path: Path, name: str) -> None:
    if not path.exists():
        raise SetupError(f"{path} does not exist.")
    with _editing(path) as (document, names):
        if name not in names:
            raise SetupError(f"{path} does not list {name}. It lists: {', '.join(names) or 'nothing'}.")
        document[_MODELS] = [item for item in document[_MODELS] if item["config"]["name"] != name]
        if document.get(_GRAPHS):
            document[_GRAPHS] = [item for item in document[_GRAPHS] if item["name"] != name]


@contextmanager
def _editing(path: Path) -> Iterator[tuple[dict[str, Any], list[str]]]:
    from filelock import FileLock  # slow to import, and reading needs no lock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        document = _load(path) if path.exists() and read_text(path).strip() else {_MODELS: []}
        names = [entry.name for entry in _validate(path, document).entries]
        document[_MODELS] = document.get(_MODELS) or []
        yield document, names
        write_atomically(path, json.dumps(document, indent=4, ensure_ascii=False) + "\n")


def _load(path: Path) -> Any:
    """Parses JSON, but takes a backslash that starts no valid escape as part of a Windows path."""
    text = escape_network_paths(read_text(path))
    for _ in range(_MAX_BARE_BACKSLASHES):
        try:
            return json.loads(text, object_pairs_hook=_object)
        except json.JSONDecodeError as error:
            if not error.msg.startswith("Invalid \\"):
                raise SetupError(f"{path}:{error.lineno}: {_explain(error)}.") from None
            backslash = text.rindex("\\", 0, error.pos + 1)
            text = f"{text[:backslash]}\\{text[backslash:]}"
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path}: {error}.") from None
    raise SetupError(f"{path}: too many single backslashes. Write paths with forward slashes.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f'"{key}" is given twice in one object')
        found[key] = value
    for key in ("base_path", "graph_path"):
        if isinstance(found.get(key), str):
            found[key] = found[key].translate(_UNESCAPE)
    return found


def _explain(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not before and not rest:
        return "the file is empty"
    if rest.startswith(("//", "/*", "#")):
        return "JSON allows no comments"
    if before.endswith(",") and rest.startswith(("]", "}")):
        return f'JSON allows no comma before "{rest[0]}"'
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def _validate(path: Path, document: Any) -> Config:
    if isinstance(document, dict) and _MODELS not in document and _GRAPHS not in document:
        if close := difflib.get_close_matches(_MODELS, document, 1, _TYPO_SIMILARITY):
            raise SetupError(f"{path} has no {_MODELS}. Is {close[0]} meant to be it?")
        raise SetupError(f"{path} has no {_MODELS}. If it belongs to a model, serve that folder with --model_path.")
    try:
        return Config.model_validate(document)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
        problem = _PROBLEMS.get(error["type"], error["msg"].removeprefix("Value error, "))
        raise SetupError(f"{path}: {where[1:] or 'the top level'} {problem}.") from None
