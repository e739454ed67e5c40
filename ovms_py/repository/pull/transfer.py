"""Downloads that resume in mid-file. The hub's own client starts a file again in each new process."""

import itertools
import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self, cast

import httpx
from huggingface_hub import constants
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from ovms_py.repository.pull import hub_client
from ovms_py.repository.pull.resources import human_size

logger = logging.getLogger(__name__)

PARTIAL = ".incomplete"
_PAUSES = (1, 2, 4)  # seconds before each new attempt, until one makes progress
_REPORT_SECONDS = 30
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)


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
        except httpx.RequestError as error:
            if _size(partial) > furthest:
                pauses, furthest = iter(_PAUSES), _size(partial)
            if hub_client.is_untrusted(error) or (pause := next(pauses, None)) is None:
                raise
            progress.say(f"The download broke off, and goes on in {pause} s: {error}".partition("\n")[0])
            time.sleep(pause)


def start_of(url: str, size: int) -> bytes:
    with _response(url, f"0-{size - 1}") as response:
        return next(_pieces(response, size), b"")


def _append(url: str, partial: Path, progress: Progress) -> None:
    had = _size(partial)
    with _response(url, f"{had}-" if had else None) as response:
        pieces, resumes = _pieces(response), response.status_code == 206
        if not resumes:
            progress.advance(-had)
        with partial.open("ab" if resumes else "wb") as file:
            for piece in pieces:
                file.write(piece)
                progress.advance(len(piece))


def _response(url: str, span: str | None) -> AbstractContextManager[httpx.Response]:
    # A range counts the bytes as they are sent, so it must not be compressed.
    headers = {"Range": f"bytes={span}", "Accept-Encoding": "identity"} if span else {}
    return hub_client.get(url, headers, constants.HF_HUB_DOWNLOAD_TIMEOUT)


def _pieces(response: httpx.Response, size: int | None = None) -> Iterator[bytes]:
    """Refuses a sign-in page that comes in place of the file, before it can overwrite an earlier attempt."""
    pieces = response.iter_bytes(size)
    first = next(pieces, b"")
    if _WEB_PAGE.match(first) and not response.url.path.endswith((".html", ".htm")):
        raise hub_client.NotAHub
    return itertools.chain([first], pieces)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
