"""Folders that hold several versions of one model, and which of those is served.

NAME/1, NAME/2                          OVMS's numbered versions
models--ORG--NAME/snapshots/COMMIT      the cache of huggingface_hub, where refs/main names the usual commit
"""

from contextlib import suppress
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.model_files.layout import PYTORCH_WEIGHTS, hub_cache_entry, language_graph
from ovms_py.model_files.provenance import read_provenance

_WEIGHTS = ("*.gguf", *PYTORCH_WEIGHTS)


def current_version(folder: Path, policy: object = None) -> Path:
    """The folder itself if it has no versions, whatever `policy`, which is OVMS's model_version_policy."""
    if _has_weights(folder):
        return folder
    if _is_hub_cache_entry(folder):
        return _snapshot(folder)
    if not (versions := numbered_versions(folder)):
        return folder
    allowed = allowed_versions(policy)
    if not (numbers := [number for number in versions if allowed is None or number in allowed]):
        held = ", ".join(map(str, sorted(versions)))
        raise SetupError(f"{folder} has no version that its model_version_policy allows. It has {held}.")
    return versions[max(numbers)]


def has_versions(folder: Path) -> bool:
    try:
        return current_version(folder) != folder
    except SetupError:
        return False


def numbered_versions(folder: Path) -> dict[int, Path]:
    """Those that hold weights: a copy begins with an empty folder, and a classic model's files have other names."""
    named = (path for path in folder.glob("[0-9]*") if path.name.isdecimal() and int(path.name) > 0)
    return {int(path.name): path for path in named if _has_weights(path) and not _was_pulled_as(path)}


def allowed_versions(policy: object) -> list[int] | None:
    """Of OVMS's model_version_policy. None allows all: a request can name no version, and so gets the highest."""
    match policy:
        case {"specific": {"versions": [*numbers]}} if numbers and all(type(number) is int for number in numbers):
            return list(numbers)
        case None | {"latest": _} | {"all": _}:
            return None
    forms = '{"latest": {}}, {"all": {}} or {"specific": {"versions": [1]}}'
    raise SetupError(f"model_version_policy must be {forms}, and is {policy}.")


def model_name(folder: Path) -> str:
    """The folder's name, or ORG/NAME for a model in the hub's cache."""
    return folder.name.removeprefix("models--").replace("--", "/") if _is_hub_cache_entry(folder) else folder.name


def owner_of(version: Path) -> Path:
    """The folder that is named after the model, and not after a commit or a number."""
    return hub_cache_entry(version) or (version.parent if version.name.isdecimal() else version)


def refuse_to_write(folder: Path) -> None:
    if entry := hub_cache_entry(folder):
        raise SetupError(
            f"{folder} is in the cache of the Hugging Face hub, which is only read.\n"
            f"To store settings or a draft model with it, give --source_model {entry} in place of --model_path."
        )


def _is_hub_cache_entry(folder: Path) -> bool:
    return (entry := hub_cache_entry(folder)) is not None and entry == folder.resolve()


def _snapshot(entry: Path) -> Path:
    """That of the main branch. But a snapshot has only the files that were asked for, which may be no weights."""
    snapshots = sorted(entry.glob("snapshots/*"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
    with suppress(OSError):
        main = (entry / "refs/main").read_text(encoding="ascii", errors="replace").strip()
        snapshots.sort(key=lambda path: path.name != main)
    if not (snapshot := next(filter(_has_weights, snapshots), None) or next(filter(_has_ggufs, snapshots), None)):
        raise SetupError(
            f"{entry} holds no weights: only some of the model's files were downloaded.\n"
            f"--source_model hf://{model_name(entry)} fetches the model."
        )
    return snapshot


def _has_weights(folder: Path) -> bool:
    return bool(language_graph(folder)) or any(file.is_file() for name in _WEIGHTS for file in folder.glob(name))


def _has_ggufs(snapshot: Path) -> bool:
    """Publishers put a quantisation that has several parts in a folder of its own."""
    return any(file.is_file() for file in snapshot.glob("*/*.gguf"))


def _was_pulled_as(path: Path) -> bool:
    """ORG/2024 is a model's name."""
    record = read_provenance(path)
    return record is not None and record.source == f"{path.parent.name}/{path.name}"
