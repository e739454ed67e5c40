"""A worker's end of the pipe."""

import re
from collections.abc import Callable
from multiprocessing.connection import Connection

from ovms_py.engine.protocol import Cancel, Output, Start, Step, Task

_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:?")


class Link:
    def __init__(self, connection: Connection, heartbeat_seconds: float | None = None) -> None:
        self.started: dict[int, Task] = {}  # not yet taken by the back end, oldest first
        self.cancelled: set[int] = set()  # for the back end to act on and clear
        self._connection, self.heartbeat_seconds = connection, heartbeat_seconds

    def has_message(self) -> bool:
        return self._connection.poll()

    def poll(self) -> None:
        while self.has_message():
            match self._connection.recv():
                case Start(job, task):
                    self.started[job] = task
                case Cancel(job):
                    if self.started.pop(job, None) is None:
                        self.cancelled.add(job)

    def wait_for_work(self, on_heartbeat: Callable[[], None] = lambda: None) -> None:
        self.poll()
        while not self.started:
            if not self._connection.poll(self.heartbeat_seconds):
                on_heartbeat()
                self.send()
            self.poll()
        self.cancelled.clear()  # of jobs that had already ended

    def take(self) -> tuple[int, Task]:
        job = next(iter(self.started))
        return job, self.started.pop(job)

    def send(self, *outputs: tuple[int, Output], cache_use: float = 0.0) -> None:
        self._connection.send(Step(outputs, cache_use))


def cause(error: Exception) -> str:
    """OpenVINO's message on one line, without the C++ source locations that it passed through."""
    return " ".join(_SOURCE_LOCATION.sub("", str(error)).split()) or type(error).__name__
