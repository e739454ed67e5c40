"""Child processes that never outlive their parent."""

import asyncio
import atexit
import ctypes
import gc
import logging.handlers
import multiprocessing
import os
import signal
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnContext
from typing import Any, TypeVar, cast

import psutil
from setproctitle import setproctitle

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
_PR_SET_PDEATHSIG = 1
_JOB_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
_POWER_THROTTLING, _EXECUTION_SPEED = 4, 1

Result = TypeVar("Result")


class ChildExited(Exception):
    """The message says how."""


class ChildProcess:
    """Runs `target(connection, *args)`. Create it on the loop's thread: Linux ties a child to its starting thread.

    The loop itself need not run yet.
    """

    def __init__(self, target: Callable[..., None], *args: object, title: str = "helper") -> None:
        """`ps` shows the `title`."""
        context = _context()
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_run, args=(title, target, far_end, *args))
        self._process.start()
        far_end.close()
        atexit.register(self._process.kill)
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        # A busy child reads nothing, so a write can block as long as a read.
        self._writer = ThreadPoolExecutor(1)
        self._write_error: Exception | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid

    def send(self, message: object) -> None:
        """Never blocks or raises. If the message cannot be written the child is ended, and `receive` says why."""
        with suppress(RuntimeError):  # the child has gone, and the writer with it
            self._writer.submit(self._write, message)

    async def receive(self) -> Any:
        _ = self._reader
        message = await self._inbox.get()
        if isinstance(message, ChildExited):
            self._inbox.put_nowait(message)
            raise message
        return message

    def cpu_seconds(self) -> float:
        """With those of its own children, which may be doing its work."""
        try:
            child = psutil.Process(self.pid)
            return float(sum(sum(member.cpu_times()[:2]) for member in (child, *child.children(recursive=True))))
        except psutil.Error:
            return 0.0

    async def kill(self) -> None:
        """Returns once the child's memory is free."""
        self._process.kill()
        atexit.unregister(self._process.kill)
        await asyncio.to_thread(self._reader.join)

    @cached_property
    def _reader(self) -> threading.Thread:
        self._loop = asyncio.get_running_loop()
        reader = threading.Thread(target=self._read, daemon=True)
        reader.start()
        return reader

    def _write(self, message: object) -> None:
        try:
            self._connection.send(message)
        except Exception as error:
            if not isinstance(error, ConnectionError):  # which means that it is exiting for a cause of its own
                self._write_error = self._write_error or error
            self._process.kill()  # or whoever waits for its answer would wait for ever

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = self._connection.recv()
                if not isinstance(message, logging.LogRecord):
                    self._deliver(message)
                elif (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    logger.handle(message)
        self._process.join()
        self._writer.shutdown(cancel_futures=True)
        self._connection.close()
        code = self._process.exitcode or 0
        status = f"0x{code:X}" if code > 0xFFFF else code  # as Windows writes the cause of a crash
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {status}"
        if error := self._write_error:
            ending = f"was stopped, as a message to it could not be written ({type(error).__name__}: {error})"
        self._deliver(ChildExited(ending))

    def _deliver(self, message: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, message)


def run_in_subprocess(function: Callable[[], Result]) -> Result:
    """Blocks while a process of its own runs `function`, and raises what that raises, or ChildProcessError."""
    with ProcessPoolExecutor(1, _context(), _become_child, ("helper",)) as child:
        try:
            return child.submit(function).result()
        except BrokenExecutor as error:
            raise ChildProcessError("its process was killed, perhaps for lack of memory") from error


@contextmanager
def importing() -> Iterator[None]:
    """Modules are never freed, so the garbage collector need not walk them, either meanwhile or in any later pause."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def set_title(title: str) -> None:
    setproctitle(f"ovms-py: {title}")


def resident_bytes(pid: int | None) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


@cache
def _context() -> SpawnContext:
    """On Windows this process first joins a job, which its children inherit, and which ends them when it ends."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job, this_process = ctypes.c_void_p(kernel.CreateJobObjectW(None, None)), ctypes.c_void_p(-1)
        limits = struct.pack("16xI124x", _KILL_ON_JOB_CLOSE)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with one flag set
        if kernel.SetInformationJobObject(job, _JOB_EXTENDED_LIMITS, limits, len(limits)):
            kernel.AssignProcessToJobObject(job, this_process)
    return multiprocessing.get_context("spawn")


class _ToParent(logging.handlers.QueueHandler):
    """So that a child's records reach the parent's log file, in its format."""

    def enqueue(self, record: logging.LogRecord) -> None:
        cast(Connection, self.queue).send(record)


def _run(title: str, target: Callable[..., None], connection: Connection, *args: object) -> None:
    _become_child(title)
    logger = logging.getLogger("ovms_py")
    logger.setLevel(logging.INFO)
    logger.addHandler(_ToParent(cast(Any, connection)))
    with suppress(EOFError, ConnectionError):
        target(connection, *args)


def _become_child(title: str) -> None:
    set_title(title)
    # Ctrl-C and service managers signal the whole group, but the parent must drain its requests first.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    if sys.platform == "linux":  # like a job, this works even while the GIL is held, and the thread below does not
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _ask_for_full_speed()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _ask_for_full_speed() -> None:
    """On battery, Windows moves a service, or a program whose window is hidden, to slowed efficiency cores."""
    if sys.platform == "win32":
        state = struct.pack("3I", 1, _EXECUTION_SPEED, 0)  # PROCESS_POWER_THROTTLING_STATE: ours to decide, and off
        ctypes.windll.kernel32.SetProcessInformation(ctypes.c_void_p(-1), _POWER_THROTTLING, state, len(state))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
