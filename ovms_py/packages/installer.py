"""Running pip or uv, to put packages into the cache folder. The server's own are never changed."""

import importlib.util
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import repeat
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.model_files.filesystem import discard, locked, make_scratch_folder, remove_tree
from ovms_py.progress import Phase, Progress, wait_for
from ovms_py.user_cache import user_cache

logger = logging.getLogger(__name__)

_is_forbidden = ContextVar("is_forbidden", default=False)


class NotInstalled(SetupError):
    """A model needs packages that are absent, and that could not or may not be installed."""


@contextmanager
def forbidden() -> Iterator[None]:
    """Nothing is installed for the work of this thread. What was set up before is used."""
    token = _is_forbidden.set(True)
    try:
        yield
    finally:
        _is_forbidden.reset(token)


def require_permission(need: str, *, is_to_convert: bool = True) -> None:
    if _is_forbidden.get():
        otherwise = ", or choose a ready model such as those of OpenVINO/" if is_to_convert else ""
        raise NotInstalled(
            f"{need}, and this request may install nothing.\n"
            f"Run `ovms-py pull` for this model on the server{otherwise}."
        )


def require_network() -> None:
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise SetupError("HF_HUB_OFFLINE is set")


def cache() -> Path:
    """Compiled packages come along, so each kind of Python has its own."""
    return (user_cache() / f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}").absolute()


def command(*arguments: str | Path) -> list[str]:
    """Takes only wheels, so no package's build script runs."""
    if uv := _uv():
        installer = [uv, "pip", "install", "--python", sys.executable]
    else:
        installer = [sys.executable, "-m", "pip", "install", "--no-user", "--no-compile", "--ignore-installed"]
    return [*installer, "--only-binary", ":all:", *map(str, arguments)]


def as_typed(arguments: Sequence[str]) -> str:
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)


def unpacked(name: str, package: str, release: str) -> Path:
    """The folder that holds a pure-Python package without its dependencies, for the model `name`."""
    folder, need = cache() / f"{package}-{release}", f"{name} needs the package {package}"
    metadata = f"{folder.name}.dist-info"  # is copied last, as it marks the folder as whole
    if (folder / metadata).exists():
        return folder

    def to(target: Path) -> list[str]:
        # Kokoro's packages say that they end at Python 3.12.
        return command("--target", target, "--no-deps", "--python-version", "3.12", f"{package}=={release}")

    require_permission(need, is_to_convert=False)
    try:
        require_network()
        with locked(folder, "process that sets up"):
            if not (folder / metadata).exists():
                logger.info("Fetching the package %s into %s", package, folder)
                remove_tree(folder)
                scratch = make_scratch_folder(folder.parent, f"{package}.")
                try:
                    run(to(scratch / "new"), scratch, f"fetching {package}")
                    for part in (package, metadata):  # a rename would keep the ACL of pip's private folder
                        shutil.copytree(scratch / "new" / part, folder / part)
                finally:
                    discard(scratch)
    except (OSError, SetupError) as error:
        raise NotInstalled(
            f"{need}, which cannot be fetched: {str(error).rstrip('.')}. "
            f"Run this where there is a network, then try again:\n{as_typed(to(folder))}"
        ) from None
    return folder


def versions_offered(package: str, scratch: Path) -> list[str]:
    """By the user's indexes, for this Python. uv cannot list them."""
    if _uv():
        return []
    listing = [sys.executable, "-m", "pip", "index", "versions", "--only-binary", ":all:", package]
    with suppress(SetupError):  # the installation will say what is wrong
        if found := re.search("(?m)^Available versions: (.*)", run(listing, scratch, f"looking for {package}")):
            return found[1].strip().split(", ")
    return []


def run(arguments: Sequence[str], scratch: Path, activity: str, variables: Mapping[str, str] | None = None) -> str:
    """Runs a command in `scratch`, and returns its output. Raises SetupError with the line that says why it failed."""
    environment = os.environ | {"TMPDIR": str(scratch), "PYTHONSAFEPATH": "1", "PYTHONUTF8": "1", **(variables or {})}
    with tempfile.TemporaryFile(dir=scratch) as log:
        process = subprocess.Popen(
            arguments, cwd=scratch, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        wait_for(process, repeat(Progress(Phase.SET_UP, activity)))
        log.seek(0)
        output = log.read().decode(errors="replace")
    logger.debug("The installer said:\n%s", output)
    if process.returncode:
        lines = output.strip().splitlines() or [f"exit status {process.returncode}"]
        raise SetupError(next((line for line in reversed(lines) if re.match(r"(?i)\w*error", line)), lines[-1])[:300])
    return output


def _uv() -> str | None:
    """uv makes environments without pip."""
    return None if importlib.util.find_spec("pip") else shutil.which("uv")
