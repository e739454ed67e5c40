"""How far a pull has come, as data. The log, the terminal's display and /api/pull each show it in their own way.

    with watching(show):
        pull(source, destination)

The work calls `report` wherever it can stop, and several times a second while it waits. So `show` also cancels it, by
raising `Cancelled`.
"""

import logging
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum, auto

from pydantic import ByteSize

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25  # between the reports of work that only waits

_LOGGED_BYTES = 10_000_000  # a smaller download is not worth a line
_DOWNLOAD_SECONDS, _WAIT_SECONDS = 30, 15  # between lines in the log


class Phase(StrEnum):
    """Roughly in their order. A model's small files are downloaded before the exporter is set up, its weights after."""

    PREPARE = auto()
    DOWNLOAD = auto()
    SET_UP = auto()
    CONVERT = auto()
    CHECK = auto()
    INSTALL = auto()


@dataclass(frozen=True)
class Progress:
    phase: Phase
    activity: str  # such as "compressing the weights"
    done: int = 0  # in bytes. It falls if a download starts over
    total: int = 0  # 0 is unknown


Watcher = Callable[[Progress], None]


class Cancelled(BaseException):
    """Like KeyboardInterrupt it is no Exception, so that nothing takes it for a failure and tries again."""


class ProgressLog:
    """A line for each tenth of a download, or each half minute on a slow link, and a sign of life from a long step."""

    def __init__(self) -> None:
        self._last = self._logged = Progress(Phase.PREPARE, "")
        self._began = self._logged_at = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        if (progress.phase, progress.total) != (self._last.phase, self._last.total):
            self._logged, self._began, self._logged_at = progress, now, now
        self._last = progress
        if line := self._line(progress, now - self._logged_at, now - self._began):
            logger.info("%s", line)
            self._logged, self._logged_at = progress, now

    def _line(self, progress: Progress, silent_for: float, elapsed: float) -> str | None:
        done, total, before = progress.done, progress.total, self._logged.done
        if progress.phase is Phase.DOWNLOAD and total:
            is_due = done * 10 // total > before * 10 // total or silent_for > _DOWNLOAD_SECONDS
            if is_due and total >= _LOGGED_BYTES and silent_for > 0:
                speed = human_size(max(done - before, 0) / silent_for)
                return f"Downloaded {human_size(done)} of {human_size(total)} ({done / total:.0%}, {speed}/s)"
        elif silent_for > _WAIT_SECONDS:
            return f"Still {progress.activity} ({elapsed:.0f} s)"
        return None


_watcher: ContextVar[Watcher] = ContextVar("watcher")


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """In place of the log's lines, and only for the work of this thread."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def report(progress: Progress) -> None:
    """Raises what the watcher raises."""
    if _watcher.get(None) is None:
        _watcher.set(ProgressLog())
    _watcher.get()(progress)


def wait_for(process: subprocess.Popen[bytes], progress: Iterator[Progress]) -> None:
    """Reports until the process ends. If the work is cancelled, the process is killed."""
    try:
        while process.returncode is None:
            report(next(progress))
            with suppress(subprocess.TimeoutExpired):
                process.wait(TICK_SECONDS)
    finally:
        process.kill()
        process.wait()


def human_size(size: float) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")
