"""The server's side of one worker: it starts it, relays its outputs, and notices when it dies or hangs."""

import asyncio
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from ovms_py.engine import worker
from ovms_py.engine.process import ChildExited, ChildProcess
from ovms_py.engine.protocol import (
    Cancel,
    Embed,
    Failure,
    Generate,
    Limits,
    Load,
    LoadFailure,
    Rerank,
    Start,
    Step,
    Task,
    Trying,
)
from ovms_py.engine.scheduler import Scheduler
from ovms_py.errors import SetupError, Unavailable
from ovms_py.settings import ServerSettings

logger = logging.getLogger(__name__)

_SHORTEST_PERIOD = 2.0  # seconds
_HEARTBEATS = 3  # of an idle worker, in a period
_MOST_PERIODS = 20  # of silence, in a prefill that is not split
_COMPILE_PERIODS = 10  # for which a load may wait for a driver
_BUSY_SHARE = 0.01  # of one core
_TOKENS_A_PERIOD = 512  # that the slowest GPU or NPU is trusted to read
_SPEECH_TOKENS = 1024  # that take as long as a phrase to speak, or a window to transcribe

# The names of OpenCL's and Level Zero's errors and calls, and the GPU plugin's words for a failed kernel or allocation.
_DEVICE_ERROR = re.compile(
    r"\b(CL_[A-Z]+_|ZE_RESULT_ERROR_|(cl|ze)[A-Z][a-z]+)|\[CL ext\]|could not execute a primitive"
)


_spare_workers: list[ChildProcess] = []


@contextmanager
def spare_worker(server: ServerSettings) -> Iterator[None]:
    """Around the event loop. The first load takes this worker, and need not wait for Python and OpenVINO to start."""
    if not server.load_on_demand:
        _spare_workers.append(_new_worker(server))
    try:
        yield
    finally:
        if _spare_workers:
            asyncio.run(stop_spare_worker())


async def stop_spare_worker() -> None:
    """If no load has taken it."""
    while _spare_workers:
        await _spare_workers.pop().kill()


def _new_worker(server: ServerSettings) -> ChildProcess:
    return ChildProcess(worker.main, _period(server) / _HEARTBEATS, title="worker")


def _period(server: ServerSettings) -> float:
    return max(server.hang_seconds, _SHORTEST_PERIOD)


class Engine:
    """It is never restarted: `serving/slot.py` puts a new one in its place."""

    def __init__(self, name: str, server: ServerSettings) -> None:
        self.fault: str | None = "it has not loaded yet"
        self.crashed: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # then `fault` says why
        self.cache_use = 0.0
        self._name, self._server = name, server
        self._heard = asyncio.Event()
        self._overwritten = asyncio.Event()
        self._period = _period(server)
        self._trying: str | None = None  # the GPU that the loading worker has chosen by itself
        self._unread: dict[int, int] = {}  # the prompt tokens of each job that has had no output yet

    @property
    def pid(self) -> int | None:
        return self._worker.pid

    async def start(self, load: Load) -> None:
        """Return once the model has answered a trial request, or raise SetupError."""
        report = await self._load(load)
        if isinstance(report, LoadFailure) and self._trying:
            report = await self._load(replace(load, device_fault=f"{self._trying} failed: {report.message}"))
        if isinstance(report, LoadFailure):
            raise SetupError(report.message)
        self.scheduler = Scheduler(report, self._server.max_queue_size, self._send)
        self.fault = None
        self._supervisor = asyncio.create_task(self._supervise())

    async def aclose(self) -> None:
        self._supervisor.cancel()
        self._fail("the server is shutting it down")
        await self._worker.kill()

    def available(self) -> Scheduler:
        if self.fault:
            raise self._unavailable()
        return self.scheduler

    async def stop_if_using(self, overwritten: Sequence[Path]) -> None:
        """OpenVINO maps weights into memory, so writing into their file changes them under the running worker."""
        if overwritten and not self.fault and await asyncio.to_thread(_maps_any, self._worker.pid, overwritten):
            self._overwritten.set()

    async def _load(self, load: Load) -> Limits | LoadFailure:
        """In a new worker, which is gone unless it has loaded."""
        self._worker = _spare_workers.pop() if _spare_workers else _new_worker(self._server)
        self._worker.send(load)  # as an argument, a large one would block this thread until the child had started
        logger.info("Loading %s in process %s", self._name, self._worker.pid)
        report = self._trying = None
        try:
            report = await self._wait_for_load(load.settings.device)
            return report
        finally:
            if not isinstance(report, Limits):
                await self._worker.kill()

    async def _wait_for_load(self, named_device: str | None) -> Limits | LoadFailure:
        """Compiling may take any time. A worker that uses no CPU at all is stuck, or waits for a driver to do it."""
        still_periods = 0
        while True:
            cpu_before = self._worker.cpu_seconds()
            try:
                async with asyncio.timeout(self._period):
                    report: Trying | Limits | LoadFailure = await self._worker.receive()
                if not isinstance(report, Trying):
                    return report
                self._trying = report.device
            except ChildExited as ending:
                return LoadFailure(f"the worker {ending} while loading. The machine may lack memory for it.")
            except TimeoutError:
                still_periods = still_periods + 1 if self._worker.cpu_seconds() == cpu_before else 0
                patience = _COMPILE_PERIODS if _has_driver(self._trying or named_device) else 1
                if still_periods >= patience:
                    return LoadFailure(f"the worker made no progress for {patience * self._period:g} s while loading.")

    def _send(self, message: Start | Cancel) -> None:
        if isinstance(message, Start):
            self._unread[message.job] = _size(message.task)
        self._worker.send(message)

    async def _supervise(self) -> None:
        self._fail(await self._run_until_fault())
        self.crashed.set_result(None)
        await self._worker.kill()

    def _fail(self, fault: str) -> None:
        self.fault, self.cache_use = fault, 0.0
        self.scheduler.fail_all(self._unavailable())

    async def _run_until_fault(self) -> str:
        faults = (self._relay_until_exit(), self._wait_for_hang(), self._wait_for_overwrite())
        watchers = [asyncio.create_task(fault) for fault in faults]
        try:
            done, _ = await asyncio.wait(watchers, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except Exception:  # a bug of ours must not leave a dead engine behind a green health check
            logger.exception("Lost track of the worker of %s", self._name)
            return "the server lost track of its worker"
        finally:
            for watcher in watchers:
                watcher.cancel()

    async def _relay_until_exit(self) -> str:
        try:
            while True:
                step: Step = await self._worker.receive()
                self._heard.set()
                self.cache_use = step.cache_use
                for job, output in step.outputs:
                    # After one, the next call may hang, or fail though a small trial passes. Only a new process helps.
                    if isinstance(output, Failure) and _DEVICE_ERROR.search(output.message):
                        return f"its device failed ({output.message.rstrip('.')})"
                    self._unread.pop(job, None)
                    self.scheduler.receive(job, output)
                # Not when a job is cancelled: the worker hears of that only after the call that it is in.
                self._unread = {job: size for job, size in self._unread.items() if self.scheduler.job(job)}
        except ChildExited as ending:
            return f"its worker {ending}"

    async def _wait_for_hang(self) -> str:
        """A worker hangs if it is silent for many periods, or also uses no CPU for longer than its work explains."""
        silent_periods = still_periods = 0
        while True:
            self._heard.clear()
            cpu_before = self._worker.cpu_seconds()
            await asyncio.sleep(self._period)
            silent_periods = 0 if self._heard.is_set() else silent_periods + 1
            is_busy = self._worker.cpu_seconds() - cpu_before > _BUSY_SHARE * self._period
            still_periods = still_periods + 1 if silent_periods and not is_busy else 0
            if silent_periods >= _MOST_PERIODS or still_periods > self._periods_in_driver():
                return f"its worker made no progress for {silent_periods * self._period:g} s"

    def _periods_in_driver(self) -> int:
        """While a GPU or an NPU reads a prompt, the worker may sleep in one call with the GIL, and can send nothing."""
        tokens = sum(self._unread.values()) if _has_driver(self.scheduler.limits.device) else 0
        return math.ceil(tokens / _TOKENS_A_PERIOD)

    async def _wait_for_overwrite(self) -> str:
        await self._overwritten.wait()
        return "its weights were overwritten while in use"

    def _unavailable(self) -> Unavailable:
        return Unavailable(f"The model {self._name} cannot answer: {self.fault}.", code="model_unavailable")


def _size(task: Task) -> int:
    """What the worker does before its first output, as so many tokens of a prompt."""
    if isinstance(task, Generate):
        return len(task.prompt)
    return sum(map(len, task.ids)) if isinstance(task, Embed | Rerank) else _SPEECH_TOKENS


def _has_driver(device: str | None) -> bool:
    return device is not None and device.upper() != "CPU"


def _maps_any(pid: int | None, files: Sequence[Path]) -> bool:
    try:
        mapped = {Path(region.path) for region in psutil.Process(pid).memory_maps()}
    except (psutil.Error, OSError, AttributeError):  # macOS does not tell
        return True
    # The worker may have a file through a hard link of the same name, in a rewritten copy of the model.
    links = ((file, other) for file in files for other in mapped if other.name == file.name)
    with suppress(OSError):  # one has just been deleted
        return any(file.resolve() in mapped for file in files) or any(file.samefile(other) for file, other in links)
    return False
