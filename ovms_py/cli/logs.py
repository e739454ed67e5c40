"""Where log records go, and how they look."""

import logging.handlers
import sys
from contextlib import suppress
from pathlib import Path

from ovms_py.cli.terminal import printable
from ovms_py.errors import SetupError

LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR")


class Formatter(logging.Formatter):
    """Only a record's first line starts in the first column, so no text inside a record can pass for another."""

    def __init__(self, *, is_plain: bool = False) -> None:
        super().__init__("%(message)s" if is_plain else "%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record)).replace("\n", "\n    ")


class _RotatableFile(logging.handlers.WatchedFileHandler):
    """Opens its path anew when the file has been renamed or deleted, as logrotate does."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", errors="backslashreplace")
        self._let_go()

    def reopenIfNeeded(self) -> None:
        super().reopenIfNeeded()
        if self.stream is None:  # it was let go, or the last try failed
            self.stream = self._open()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a folder that is gone must not fail whatever logs; standard error has the record
            super().emit(record)
            self._let_go()

    def _let_go(self) -> None:
        """Windows renames no file that Python has open."""
        if sys.platform == "win32" and (stream := self.stream):
            self.stream = None
            stream.close()


def configure(level: str, path: Path | None, *, is_plain: bool = False) -> None:
    """TRACE is DEBUG with the libraries' records too. A plain log has no time or level, except in its file."""
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if path:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            handlers.append(_RotatableFile(path))
        except OSError as error:
            raise SetupError(f"Cannot write the log to {path}: {error.strerror}. Choose another --log_path.") from None
    for handler in handlers:
        handler.setFormatter(Formatter(is_plain=is_plain and handler is handlers[0]))
    libraries = {"TRACE": "DEBUG", "ERROR": "ERROR"}.get(level, "WARNING")
    logging.basicConfig(level=libraries, handlers=handlers, force=True)
    for package in ("ovms_py", "io_processing"):
        logging.getLogger(package).setLevel("DEBUG" if level == "TRACE" else level)
