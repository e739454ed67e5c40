"""The folder in which the BFCL harness keeps a run: resuming it, and reading what became of each case."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.accuracy.breaches import breaches
from scripts.accuracy.cases import REGISTRY_NAME, Case
from scripts.support.command import ScriptError

OUTCOMES = "outcomes.json"
REQUEST_ERROR = "request_error"
CONTEXT_OVERFLOW = "context_overflow"
_OVERFLOW_CODES = ("context_length_exceeded", "exceed_context_size_error")  # OpenAI's and llama.cpp's

Row = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    id: str
    category: str
    seconds: Sequence[float] = ()  # one for each request
    failure: str | None = None
    reason: str = ""
    breaches: Sequence[str] = ()  # of a tool's schema


def resume(folder: Path, settings: Mapping[str, object]) -> set[str]:
    """Return the ids that have an answer. Failed requests are forgotten, so that they are sent again."""
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / "settings.json"
    files = {path: [row for row in _rows(path) if "traceback" not in row] for path in _files(folder, "result")}
    answered = {row["id"] for rows in files.values() for row in rows}
    if answered:
        earlier = json.loads(record.read_text(encoding="utf-8")) if record.exists() else {}
        if changed := [name for name in settings if earlier.get(name) != settings[name]]:
            raise ScriptError(f"{folder} holds a run with another {', '.join(changed)}. Choose another --out.")
    for path, rows in files.items():
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    for path in _files(folder, "score"):
        path.unlink()
    record.write_text(json.dumps(settings, indent=1), encoding="utf-8")
    return answered


def read_outcomes(folder: Path, cases: Sequence[Case]) -> list[Outcome]:
    results = {row["id"]: row for path in _files(folder, "result") for row in _rows(path)}
    score_files = _files(folder, "score")
    # After a line of totals, a score file lists only the failures.
    failures = {row["id"]: row for path in score_files for row in _rows(path) if "id" in row}
    scored = {path.stem.split("_", 2)[2].removesuffix("_score") for path in score_files}
    if missing := [case.id for case in cases if case.id not in results or case.category not in scored]:
        raise ScriptError(f"{len(missing)} cases have no score yet, such as {missing[0]}. Run again to resume.")
    return [_outcome(case, results[case.id], failures.get(case.id)) for case in cases]


def _outcome(case: Case, result: Row, failure: Row | None) -> Outcome:
    if "traceback" in result:  # in the irrelevance categories, the harness takes this for a right refusal
        reason = str(result["result"])
        kind = CONTEXT_OVERFLOW if any(code in reason for code in _OVERFLOW_CODES) else REQUEST_ERROR
        return Outcome(case.id, case.category, failure=kind, reason=reason)
    seconds = list(_flatten(result["latency"]))
    broken = list(breaches(case, _flatten(result["result"])))
    if failure is None:
        return Outcome(case.id, case.category, seconds, breaches=broken)
    error = failure["error"]
    kind, why = (
        (error["error_type"], error["error_message"]) if isinstance(error, dict) else (failure["error_type"], error)
    )
    reason = " ".join(str(part) for part in _flatten(why))
    return Outcome(case.id, case.category, seconds, kind, f"{reason} Reply: {json.dumps(result['result'])}", broken)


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
