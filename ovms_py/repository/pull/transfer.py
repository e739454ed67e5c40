"""Downloads that resume in mid-file. The hub's own client starts a file again in each new process."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm  # type: ignore[attr-defined]

from ovms_py.repository.pull.resources import human_size

logger = logging.getLogger(__name__)

PARTIAL = ".incomplete"
_PAUSES = (1, 2, 4)  # seconds before each new attempt, until one makes progress
_REPORT_SECONDS = 30


class Progress:
    """A bar on a terminal, and a line in the log for each tenth, or each half minute on a slow link."""

    def __init__(self, total: int, shown: bool) -> None:
        self._total, self._shown = total, shown
        self._done = self._reported = 0
        self._reported_at = time.monotonic()
        hidden = not (shown and sys.stderr.isatty())
        self._bar = cast(Any, tqdm)(total=total, unit="B", unit_scale=True, leave=False, disable=hidden)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def advance(self, size: int) -> None:
        self._done += size
        self._bar.update(size)
        if not self._shown or (seconds := time.monotonic() - self._reported_at) <= 0:
            return
        if self._done * 10 // self._total > self._reported * 10 // self._total or seconds > _REPORT_SECONDS:
            share, speed = self._done / self._total, human_size(max(self._done - self._reported, 0) / seconds)
            self.say(f"Downloaded {human_size(self._done)} of {human_size(self._total)} ({share:.0%}, {speed}/s)")
            self._reported, self._reported_at = self._done, time.monotonic()

    def say(self, text: str) -> None:
        self._bar.clear()
        logger.info("%s", text)
        self._bar.refresh()


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def received(path: Path) -> int:
    """The bytes that earlier attempts at a file have left."""
    return _size(partial_path(path))


def download(url: str, partial: Path, size: int | None, progress: Progress) -> None:
    """Fetches what `partial` lacks."""
    if size is None:
        partial.unlink(missing_ok=True)  # it may be whole, and a range past the end is refused
    pauses, furthest = iter(_PAUSES), _size(partial)
    while not (partial.exists() and size is not None and _size(partial) >= size):
        try:
            return _append(url, partial, progress)
        except Exception as error:
            if _size(partial) > furthest:
                pauses, furthest = iter(_PAUSES), _size(partial)
            if not _is_transient(error) or (pause := next(pauses, None)) is None:
                raise
            progress.say(f"The download broke off, and goes on in {pause} s: {error}".partition("\n")[0])
            time.sleep(pause)


def start_of(url: str, size: int) -> bytes:
    with _response(url, f"0-{size - 1}") as response:
        return bytes(next(response.iter_bytes(size), b""))


def _append(url: str, partial: Path, progress: Progress) -> None:
    had = _size(partial)
    with _response(url, f"{had}-" if had else None) as response:
        resumes = response.status_code == 206
        if not resumes:
            progress.advance(-had)
        with partial.open("ab" if resumes else "wb") as file:
            for piece in response.iter_bytes():
                file.write(piece)
                progress.advance(len(piece))


@contextmanager
def _response(url: str, span: str | None) -> Iterator[Any]:
    # A range counts the bytes as they are sent, so it must not be compressed.
    headers = build_hf_headers() | ({"Range": f"bytes={span}", "Accept-Encoding": "identity"} if span else {})
    with get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
    ) as response:
        if response.is_error:
            response.read()
        hf_raise_for_status(response)
        yield response


def _is_transient(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (408, 429, 500, 502, 503, 504)
    return not isinstance(error, OSError)  # an OSError comes from the disk, not the network


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
