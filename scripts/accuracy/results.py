"""The folder in which the BFCL harness keeps a run: resuming it, and reading what became of each case."""

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from scripts.accuracy import breaches
from scripts.accuracy.cases import REGISTRY_NAME, Case
from scripts.support.command import ScriptError

OUTCOMES = "outcomes.json"
REQUEST_ERROR = "request_error"
CONTEXT_OVERFLOW = "context_overflow"
_OVERFLOW_CODES = ("context_length_exceeded", "exceed_context_size_error")  # OpenAI's and llama.cpp's
# A memory question is asked after its scenario's conversations, in which the model fills the memory.
_MEMORY_ID = re.compile(r"(?P<category>memory_\w+?)(?P<fills>_prereq)?_\d+-(?P<scenario>\w+)-\d+")

Row = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    id: str
    category: str
    seconds: Sequence[float] = ()  # one for each request
    failure: str | None = None
    reason: str = ""
    breaches: Sequence[str] = ()  # one for each call that breaks its tool's schema
    breach_kinds: Sequence[str] = ()
    calls: int | None = None  # None in a run that was scored before calls and kinds were counted


def stored_settings(folder: Path) -> Row:
    record = folder / "settings.json"
    return json.loads(record.read_text(encoding="utf-8")) if record.exists() else {}


def resume(folder: Path, settings: Mapping[str, object]) -> set[str]:
    """Return the ids that have an answer. Failed requests are forgotten, so that they are sent again."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {path: list(_rows(path)) for path in _files(folder, "result")}
    spoiled = _spoiled_memories(row for rows in files.values() for row in rows)
    files = {path: [row for row in rows if _stands(row, spoiled)] for path, rows in files.items()}
    answered = {row["id"] for rows in files.values() for row in rows}
    if answered:
        earlier = stored_settings(folder)
        if "aids" not in earlier:  # nobody can now say which were on
            settings = {name: value for name, value in settings.items() if name != "aids"}
        if changed := [name for name in settings if earlier.get(name) != settings[name]]:
            raise ScriptError(f"{folder} holds a run with another {', '.join(changed)}. Choose another --out.")
    for path, rows in files.items():
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    for path in _files(folder, "score"):
        path.unlink()
    (folder / "settings.json").write_text(json.dumps(settings, indent=1), encoding="utf-8")
    return answered


def read_outcomes(folder: Path, cases: Sequence[Case]) -> list[Outcome]:
    results = {row["id"]: row for path in _files(folder, "result") for row in _rows(path)}
    score_files = _files(folder, "score")
    # After a line of totals, a score file lists only the failures.
    failures = {row["id"]: row for path in score_files for row in _rows(path) if "id" in row}
    scored = {path.stem.split("_", 2)[2].removesuffix("_score") for path in score_files}
    if missing := [case.id for case in cases if case.id not in results or case.category not in scored]:
        raise ScriptError(f"{len(missing)} cases have no score yet, such as {missing[0]}. Run again to resume.")
    spoiled = _spoiled_memories(results.values())
    return [_outcome(it, spoiled.get(_memory(it.id)) or results[it.id], failures.get(it.id)) for it in cases]


def _memory(case_id: str) -> str | None:
    found = _MEMORY_ID.fullmatch(case_id)
    return f"{found['category']}/{found['scenario']}" if found else None


def _fills_memory(row: Row) -> bool:
    return bool((found := _MEMORY_ID.fullmatch(row["id"])) and found["fills"])


def _spoiled_memories(rows: Iterable[Row]) -> dict[str | None, Row]:
    """With the failed request that spoiled each. An overflow is the model's own limit, and the harness goes on."""
    return {_memory(row["id"]): row for row in rows if _fills_memory(row) and _error(row) == REQUEST_ERROR}


def _stands(row: Row, spoiled: Container[str | None]) -> bool:
    return _memory(row["id"]) not in spoiled and (not _error(row) or _fills_memory(row))


def _error(row: Row) -> str | None:
    if "traceback" not in row:
        return None
    return CONTEXT_OVERFLOW if any(code in str(row["result"]) for code in _OVERFLOW_CODES) else REQUEST_ERROR


def _outcome(case: Case, result: Row, failure: Row | None) -> Outcome:
    if kind := _error(result):  # in the irrelevance categories, the harness takes this for a right refusal
        return Outcome(case.id, case.category, failure=kind, reason=str(result["result"]), calls=0)
    calls = breaches.calls(_flatten(result["result"]))
    broken = [(name, faults) for name, arguments in calls if (faults := breaches.faults(case, name, arguments))]
    outcome = Outcome(
        case.id,
        case.category,
        list(_flatten(result["latency"])),
        breaches=[f"{name}: {'; '.join(why for _, why in faults)}" for name, faults in broken],
        breach_kinds=sorted({kind for _, faults in broken for kind, _ in faults}),
        calls=len(calls),
    )
    if failure is None:
        return outcome
    error = failure["error"]
    kind, why = (
        (error["error_type"], error["error_message"]) if isinstance(error, dict) else (failure["error_type"], error)
    )
    reason = " ".join(str(part) for part in _flatten(why))
    return replace(outcome, failure=kind, reason=f"{reason} Reply: {json.dumps(result['result'])}")


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _flatten(item)
    else:
        yield value


def _files(folder: Path, kind: str) -> list[Path]:
    return sorted((folder / kind / REGISTRY_NAME).rglob(f"BFCL_v*_{kind}.json"))


def _rows(path: Path) -> Iterator[Row]:
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):  # an interrupted run can leave half a line
            yield json.loads(line)
