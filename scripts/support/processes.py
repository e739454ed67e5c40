"""Starting child processes, and watching them."""

import os
import socket
import time
from collections.abc import Callable
from typing import TypeVar

import psutil

from scripts.support.command import ScriptError

T = TypeVar("T")

# Runs a command with no network but loopback, which it must bring up itself.
UNSHARE = ("unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")


def clean_environment() -> dict[str, str]:
    """This process's environment, without the settings that its user may have exported for a server of their own."""
    return {key: value for key, value in os.environ.items() if key != "API_KEY" and not key.startswith("OVMS_")}


def is_unshared() -> bool:
    return os.getpid() == 1 and [name for _, name in socket.if_nameindex()] == ["lo"]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_until(condition: Callable[[], T], seconds: float = 120, pause: float = 0.05) -> T:
    """The first true value of `condition`. The deadline only keeps a failing run from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise ScriptError(f"Still waiting after {seconds} s.")
        time.sleep(pause)
    return value


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
