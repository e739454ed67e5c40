"""Downloads that resume in mid-file. The hub's own client starts a file again in each new process."""

import itertools
import logging
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import httpx
from huggingface_hub import constants

from ovms_py.progress import Phase, Progress, report
from ovms_py.repository.pull import hub_client

logger = logging.getLogger(__name__)

PARTIAL = ".incomplete"
_PAUSES = (1, 2, 4)  # seconds before each new attempt, until one makes progress
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)


@dataclass
class Meter:
    """Counts the bytes of the files that are fetched together."""

    done: int
    total: int
    file: str = ""

    def advance(self, size: int) -> None:
        self.done += size
        done = min(max(self.done, 0), self.total)  # a mirror may not list every size
        report(Progress(Phase.DOWNLOAD, f"downloading {self.file}", done, self.total))


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def received(path: Path) -> int:
    """The bytes that earlier attempts at a file have left."""
    return _size(partial_path(path))


def download(url: str, partial: Path, size: int | None, meter: Meter) -> None:
    """Fetches what `partial` lacks."""
    if size is None:
        partial.unlink(missing_ok=True)  # it may be whole, and a range past the end is refused
    pauses, furthest = iter(_PAUSES), _size(partial)
    while not (partial.exists() and size is not None and _size(partial) >= size):
        try:
            return _append(url, partial, meter)
        except httpx.RequestError as error:
            if _size(partial) > furthest:
                pauses, furthest = iter(_PAUSES), _size(partial)
            if hub_client.is_untrusted(error) or (pause := next(pauses, None)) is None:
                raise
            logger.info("The download broke off, and goes on in %s s: %s", pause, str(error).partition("\n")[0])
            time.sleep(pause)
            meter.advance(0)  # so that a pull can be cancelled while nothing arrives


def start_of(url: str, size: int) -> bytes:
    with _response(url, f"0-{size - 1}") as response:
        return next(_pieces(response, size), b"")


def _append(url: str, partial: Path, meter: Meter) -> None:
    had = _size(partial)
    with _response(url, f"{had}-" if had else None) as response:
        pieces, resumes = _pieces(response), response.status_code == 206
        if not resumes:
            meter.advance(-had)
        with partial.open("ab" if resumes else "wb") as file:
            for piece in pieces:
                file.write(piece)
                meter.advance(len(piece))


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
