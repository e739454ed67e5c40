"""What it takes to start a server and wait for it. This module needs only the standard library."""

import os
import socket
import time


def clean_environment():
    """This process's environment, without the settings that its user may have exported for a server of their own."""
    return {key: value for key, value in os.environ.items() if key != "API_KEY" and not key.startswith("OVMS_")}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    """The first true value of `condition`. The deadline only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value
