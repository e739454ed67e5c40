"""What `ovms-py check` concludes from its trials, as a table and as JSON."""

import getpass
import json
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ovms_py.cli.check.trial import Measurements
from ovms_py.cli.terminal import command_line, table, versions
from ovms_py.engine.genai import devices
from ovms_py.memory import GIGABYTE, host_memory
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import ModelSettings
from ovms_py.user_cache import user_cache

_WORTH_A_FLAG = 0.9  # of the time without it; a smaller gain may be noise
_PATH = re.compile(r"""(?:<path>|\b[A-Za-z]:[\\/]|\\\\|(?<![\w/])/(?=[^\s/]+/))[^\s'"]*""")


@dataclass(frozen=True)
class Row:
    device: str
    name: str
    driver: str | None
    settings: ModelSettings
    measured: Measurements | None  # None if the model is not exported for the device
    variant: str = ""  # how this trial differs from the device's plain one
    flags: Sequence[str] = ()  # that make that difference

    @property
    def label(self) -> str:
        return f"{self.device}, {self.variant}" if self.variant else self.device


@dataclass(frozen=True)
class Report:
    rows: Sequence[Row]
    default_device: str
    expects_calls: bool  # whether the model is known to make the trial's calls

    def faults(self, row: Row) -> list[str]:
        return list(self._faults(row, row.measured)) if row.measured else []

    def _faults(self, row: Row, measured: Measurements) -> Iterator[str]:
        if measured.error:
            yield measured.error
        elif devices.accelerators(row.device) and row.settings.enable_device_check and not measured.agreement:
            yield "it could not be compared with the CPU"
        others = [other.measured for other in self.rows if other.measured and other.settings.path == row.settings.path]
        # A model that makes the call nowhere is at fault itself, and the machine is not.
        if measured.tool_call is False and (self.expects_calls or any(other.tool_call for other in others)):
            yield "the tool call was wrong"
        if measured.forced_call is False:
            yield "the forced call did not fit its schema"
        caches = measured.backend == "batching" and row.settings.scheduler.enable_prefix_caching
        if measured.reuse == 0 and caches and not row.settings.scheduler.cache_eviction_config:
            yield "the second turn found nothing in the prefix cache"

    @property
    def is_ok(self) -> bool:
        return self.recommended_flags is not None and not any(map(self.faults, self.rows))

    @property
    def recommended_flags(self) -> list[str] | None:
        """None if nothing works."""

        def cost(row: Row) -> float:
            assert row.measured and row.measured.work_seconds
            needed = (row.device != self.default_device) + bool(row.flags)
            return row.measured.work_seconds / _WORTH_A_FLAG**needed

        best = min((row for row in self.rows if row.measured and not self.faults(row)), key=cost, default=None)
        if best is None:
            return None
        return ["--target_device", best.device, *best.flags] if best.flags or best.device != self.default_device else []

    def as_text(self) -> str:
        names = {row.device: f"{row.name}{f', driver {row.driver}' if row.driver else ''}" for row in self.rows}
        columns = _SPEECH_COLUMNS if self.rows[0].settings.kind.is_speech else _COLUMNS
        cells = [(row.label, *(show(row.measured) for show in columns.values())) for row in self.rows if row.measured]
        notes = [f"WRONG on {row.label}: {fault}" for row in self.rows for fault in self.faults(row)]
        notes += [
            f"{row.device} was not tried: it needs an export of its own. Add --target_device {row.device} to a pull."
            for row in self.rows
            if not row.measured
        ]
        if all(row.measured.tool_call is False for row in self.rows if row.measured):
            notes.append("This model did not make the tool calls rightly on any device.")
        flags = self.recommended_flags
        notes.append("No device works." if flags is None else f"Recommended flags: {command_line(flags) or 'none'}")
        sections = [table(list(names.items())), table([("DEVICE", *columns), *cells]), "\n".join(notes)]
        return "\n\n".join(sections)

    def as_json(self) -> str:
        model = ModelFolder(self.rows[0].settings.path)
        is_public = model.provenance and not model.provenance.is_local
        report = {
            "ok": self.is_ok,
            "recommended_flags": self.recommended_flags,
            "system": {"os": platform.platform(), "python": platform.python_version(), "memory": host_memory().total},
            "versions": versions(),
            "model": {
                "source": model.summary.source if is_public else None,
                "kind": self.rows[0].settings.kind.name,
                "architecture": model.summary.architecture,
                "precision": model.summary.precision,
                "bytes": model.summary.size,
            },
            "devices": [self._entry(row) for row in self.rows],
        }
        return json.dumps(report, indent=2)

    def _entry(self, row: Row) -> dict[str, Any]:
        figures = asdict(row.measured) if row.measured else {}
        figures.pop("error", None)
        facts = {"device": row.device, "variant": row.variant or None, "name": row.name, "driver": row.driver}
        rounded = {name: round(value, 2) if isinstance(value, float) else value for name, value in figures.items()}
        faults = [_anonymous(fault, row.settings) for fault in self.faults(row)]
        return {**facts, "flags": list(row.flags), "tried": bool(row.measured), "faults": faults, **rounded}


def _anonymous(message: str, settings: ModelSettings) -> str:
    """The folders that are known go first, as only their own text tells where a path with spaces ends."""
    known = [*settings.paths, settings.chat_template, settings.plugin_config.get("CACHE_DIR"), user_cache()]
    user = None
    with suppress(KeyError, OSError, RuntimeError):  # a user with no entry in the system's list
        known, user = [*known, Path.home()], getpass.getuser()
    folders = {folder for path in filter(None, known) for folder in (Path(path), *Path(path).parents[:-1])}
    spellings = {text for folder in folders for text in (str(folder), folder.as_posix(), repr(str(folder))[1:-1])}
    for spelling in sorted(spellings - {"/", "."}, key=len, reverse=True):
        # A library may have put the letters outside ASCII through a code page.
        message = re.sub(r"[^\s/\\]+".join(map(re.escape, re.split(r"[^ -~]+", spelling))), "<path>", message)
    message = _PATH.sub("<path>", message)
    return re.sub(rf"\b{re.escape(user)}\b", "<user>", message, flags=re.IGNORECASE) if user else message


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _outcome(passed: bool | None) -> str:
    return {True: "right", False: "wrong", None: "-"}[passed]


_COLUMNS: dict[str, Callable[[Measurements], str]] = {
    "LOAD": lambda measured: "failed" if measured.load_seconds is None else f"{measured.load_seconds:.1f} s",
    "AGAINST THE CPU": lambda measured: measured.agreement or "-",
    "CALL": lambda measured: _outcome(measured.tool_call),
    "FORCED": lambda measured: _outcome(measured.forced_call),
    "REUSE": lambda measured: _figure(measured.reuse, "{:.0%}"),
    "PROMPT": lambda measured: _figure(measured.prompt_tokens_per_second, "{:.0f}/s"),
    "REPLY": lambda measured: _figure(measured.reply_tokens_per_second, "{:.1f}/s"),
    "WORK": lambda measured: _figure(measured.work_seconds, "{:.1f} s"),
    "MEMORY": lambda measured: f"{measured.peak_memory_bytes / GIGABYTE:.2f} GB",
}
_SPEECH_COLUMNS: dict[str, Callable[[Measurements], str]] = {
    **{name: _COLUMNS[name] for name in ("LOAD", "AGAINST THE CPU")},
    "AUDIO": lambda measured: _figure(measured.audio_seconds_per_second, "{:.1f} s/s"),
    **{name: _COLUMNS[name] for name in ("WORK", "MEMORY")},
}
