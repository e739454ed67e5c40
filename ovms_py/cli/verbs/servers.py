"""The servers that a verb can reach: the one at --rest_port, and the one that each `run` starts if it finds none."""

import json
import logging
import os
import secrets
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ovms_py.cli import translate
from ovms_py.cli.remote import Remote
from ovms_py.settings import Catalog, ServerSettings
from ovms_py.user_cache import user_cache


def named(given: Namespace) -> Remote:
    return Remote(translate.server_settings(given, None))


@contextmanager
def private(given: Namespace, read_catalog: Callable[[], Catalog]) -> Iterator[Remote]:
    """It runs in this process, on a free port and with a key of its own, until the block ends."""
    from ovms_py.engine.process import importing
    from ovms_py.engine.supervisor import spare_worker

    own = replace(
        translate.server_settings(given, None),
        addresses=ServerSettings.addresses,
        port=0,
        api_key=secrets.token_urlsafe(),
        tls_certificate=None,
        drain_seconds=0,
    )
    if not given.log_level:  # the chat shows each failure itself
        logging.getLogger("ovms_py").setLevel(logging.WARNING)
        logging.getLogger("ovms_py.api.http.request_log").disabled = True
    with spare_worker(own):
        with importing():
            from ovms_py.cli.server import in_background

        with in_background(replace(own, load_on_demand=True), read_catalog) as port, _announcing(port, own.api_key):
            yield Remote(replace(own, port=port))


def of_other_runs() -> Iterator[Remote]:
    for path in _announcements().glob("*.json"):
        with suppress(OSError, ValueError, LookupError):
            run = json.loads(path.read_bytes())
            if psutil.pid_exists(run["process"]):
                yield Remote(ServerSettings(port=run["port"], api_key=run["key"]))
            else:
                path.unlink()  # it was killed


@contextmanager
def _announcing(port: int, key: str | None) -> Iterator[None]:
    """For `ps` and `stop` in another terminal, in a file that only this user can read."""
    with ExitStack() as stack:
        with suppress(OSError):  # a chat works without it
            _announcements().mkdir(parents=True, exist_ok=True)
            handle, name = tempfile.mkstemp(".json", dir=_announcements())
            stack.callback(Path(name).unlink, missing_ok=True)
            with os.fdopen(handle, "w", encoding="utf-8") as file:
                json.dump({"process": os.getpid(), "port": port, "key": key}, file)
        yield


def _announcements() -> Path:
    return user_cache() / "running"
