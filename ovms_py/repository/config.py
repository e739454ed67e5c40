"""config.json, in which OVMS lists the models to serve."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.model_files.text import read_text
from ovms_py.repository.paths import is_plain_text, keep_network_paths, write_atomically

CONFIG_FILE = "config.json"

_MODELS, _GRAPHS = "model_config_list", "mediapipe_config_list"
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
# JSON reads the backslashes of a pasted Windows path, such as models\bert, as control characters.
_UNESCAPE = str.maketrans({"\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})
_MAX_BARE_BACKSLASHES = 2000
_CLOSE = 0.8  # above the likeness of OVMS's own keys, such as pipeline_config_list, to ours
_SETTINGS_ADVICE = "A model's folder is its base_path, and --configure stores its settings in its graph.pbtxt."
_MODEL_FOLDER_ADVICE = "If it belongs to a model, serve that folder with --model_path."


@dataclass(frozen=True)
class Entry:
    name: str
    base_path: str | None
    graph_path: str | None
    remarks: Sequence[str]  # on keys that have no effect


@dataclass(frozen=True)
class Config:
    entries: Sequence[Entry]
    metrics_enable: bool
    metrics_list: Sequence[str]
    remarks: Sequence[str]  # on keys outside the entries that have no effect


def read_config(path: Path) -> Config:
    return _interpret(path, _load(path))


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
        names = [entry.name for entry in _interpret(path, document).entries]
        document[_MODELS] = document.get(_MODELS) or []
        yield document, names
        write_atomically(path, json.dumps(document, indent=4, ensure_ascii=False) + "\n")


def _load(path: Path) -> Any:
    text = keep_network_paths(read_text(path))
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


def _interpret(path: Path, document: Any) -> Config:
    def check(value: Any, kind: type, where: str) -> Any:
        if not isinstance(value, kind):
            raise SetupError(f"{path}: {where} must be {_JSON_NAMES[kind]}.")
        return value

    def optional(holder: Mapping[str, Any], key: str, kind: type, where: str = "") -> Any:
        return kind() if holder.get(key) is None else check(holder[key], kind, where + key)

    def entry(item: Any, where: str) -> Entry:
        name = check(check(item, dict, where).get("name"), str, f"{where}.name")
        if not is_plain_text(name):
            raise SetupError(f"{path}: {where}.name must be printable text, not {name!r}.")
        base_path, graph_path = (optional(item, key, str, f"{where}.") or None for key in ("base_path", "graph_path"))
        remarks = _unknown_keys(item, ("name", "base_path", "graph_path"), name, _SETTINGS_ADVICE)
        return Entry(name, base_path, graph_path, remarks)

    if _MODELS not in check(document, dict, "the top level") and _GRAPHS not in document:
        close = difflib.get_close_matches(_MODELS, document, n=1, cutoff=_CLOSE)
        advice = f"Is {close[0]} meant to be it?" if close else _MODEL_FOLDER_ADVICE
        raise SetupError(f"{path} has no {_MODELS}. {advice}")
    entries = [
        entry(check(item, dict, f"{_MODELS}[{index}]").get("config"), f"{_MODELS}[{index}].config")
        for index, item in enumerate(optional(document, _MODELS, list))
    ]
    entries += [entry(item, f"{_GRAPHS}[{index}]") for index, item in enumerate(optional(document, _GRAPHS, list))]
    monitoring = optional(document, "monitoring", dict)
    metrics = optional(monitoring, "metrics", dict, "monitoring.")
    remarks = [
        *_unknown_keys(document, (_MODELS, _GRAPHS, "monitoring"), "the top level"),
        *_unknown_keys(monitoring, ("metrics",), "monitoring"),
        *_unknown_keys(metrics, ("enable", "metrics_list"), "monitoring.metrics"),
    ]
    for index, item in enumerate(optional(document, _MODELS, list)):
        remarks += _unknown_keys(item, ("config",), f"{_MODELS}[{index}]", 'A model\'s keys belong inside "config".')
    names = optional(metrics, "metrics_list", list, "monitoring.metrics.")
    return Config(
        entries,
        metrics_enable=optional(metrics, "enable", bool, "monitoring.metrics."),
        metrics_list=[check(name, str, "each of monitoring.metrics.metrics_list") for name in names],
        remarks=remarks,
    )


def _unknown_keys(holder: Mapping[str, Any], known: Sequence[str], owner: str, advice: str = "") -> list[str]:
    remarks, others = [], []
    for key in (key for key in holder if key not in known):
        if close := difflib.get_close_matches(key.lower(), known, n=1, cutoff=_CLOSE):
            remarks.append(f"{key} of {owner} has no effect. Did you mean {close[0]}?")
        else:
            others.append(key)
    return remarks + ([f"{', '.join(others)} of {owner} has no effect. {advice}".rstrip()] if others else [])
