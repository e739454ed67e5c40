"""The one line at the foot of a terminal that shows what the command is busy with."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any

from ovms_py.cli.terminal import printable
from ovms_py.progress import Phase, Progress, watching

_TITLES = {Phase.SET_UP: "Setting up", Phase.CONVERT: "Converting", Phase.CHECK: "Checking"}
_MEASURED = "{desc} {percentage:3.0f}% |{bar}| {n_fmt}B of {total_fmt}B, {rate_fmt}, {remaining} left"
_UNMEASURED = "{desc} ({elapsed})"
_LONGEST_ACTIVITY = 28  # beside a bar, in 80 columns
_FRAME_SECONDS = 0.15


@contextmanager
def showing_pulls() -> Iterator[None]:
    """On a terminal, download, conversion and checks share one line below the log. Elsewhere they are logged."""
    with ExitStack() as stack:
        if sys.stderr.isatty():
            stack.enter_context(watching(_PullLine(stack)))
        yield


@contextmanager
def spinner(text: str) -> Iterator[None]:
    """Shows nothing of a wait that is short, or outside a terminal."""
    ended = threading.Event()

    def spin() -> None:
        if sys.stderr.isatty() and not ended.wait(2 * _FRAME_SECONDS):
            with ExitStack() as stack:
                line, frames = _line(stack, bar_format=_UNMEASURED), cycle("|/-\\")
                while not ended.wait(_FRAME_SECONDS):
                    line.set_description_str(f"{next(frames)} {printable(text)}".rstrip())

    (thread := threading.Thread(target=spin, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class _PullLine:
    """Each step takes the line over, and has a clock of its own."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack.enter_context(ExitStack())
        self._line: Any = None
        self._step: object = None
        self._drawn_at = 0.0

    def __call__(self, progress: Progress) -> None:
        step, now = (progress.phase, progress.total or progress.activity), time.monotonic()
        if step != self._step:
            self._stack.close()
            shape = _MEASURED if progress.total else _UNMEASURED
            self._step = step
            self._line = _line(self._stack, _title(progress), progress.total or None, progress.done, bar_format=shape)
        elif now - self._drawn_at > _FRAME_SECONDS:
            self._drawn_at = now
            self._line.set_description_str(_title(progress), refresh=False)
            self._line.update(progress.done - self._line.n)


def _title(progress: Progress) -> str:
    activity = " ".join(printable(progress.activity).split())
    if progress.total and len(activity) > _LONGEST_ACTIVITY:
        activity = f"{activity[: _LONGEST_ACTIVITY - 3]}..."
    title = None if progress.total else _TITLES.get(progress.phase)
    return f"{title}: {activity}" if title else activity[:1].upper() + activity[1:]


def _line(stack: ExitStack, title: str = "", total: int | None = None, done: int = 0, *, bar_format: str) -> Any:
    """It is erased when the stack closes. Until then, the log is written above it."""
    from tqdm.contrib.logging import logging_redirect_tqdm  # slow to import, and most commands show no progress
    from tqdm.std import tqdm

    stack.enter_context(logging_redirect_tqdm())
    options: dict[str, Any] = {"unit": "B", "unit_scale": True, "mininterval": 0, "miniters": 0, "smoothing": 0.05}
    line = tqdm(
        desc=title, total=total, initial=done, bar_format=bar_format, leave=False, dynamic_ncols=True, **options
    )
    return stack.enter_context(line)
