"""The server's side of one worker: it starts it, relays its outputs, and notices when it dies or hangs."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

import psutil

from ovms_py.engine import worker
from ovms_py.engine.link import HEARTBEAT_SECONDS
from ovms_py.engine.process import ChildExited, ChildProcess
from ovms_py.engine.protocol import Limits, Load, LoadFailure
from ovms_py.engine.scheduler import Scheduler
from ovms_py.errors import SetupError, Unavailable
from ovms_py.settings import ServerSettings

logger = logging.getLogger(__name__)

_BUSY_PATIENCE = 20  # times hang_seconds: a prefill that is not split gives no sign of life but CPU time
_BUSY_SHARE = 0.01  # of one core


class Engine:
    """It is never restarted: `serving/slot.py` puts a new one in its place."""

    def __init__(self, name: str, server: ServerSettings) -> None:
        self.fault: str | None = "it has not loaded yet"
        self.crashed: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # then `fault` says why
        self.cache_use = 0.0
        self._name, self._server = name, server
        self._heard = asyncio.Event()
        self._overwritten = asyncio.Event()
        self._period = max(server.hang_seconds, 2 * HEARTBEAT_SECONDS)

    @property
    def pid(self) -> int | None:
        return self._worker.pid

    async def start(self, load: Load) -> None:
        """Return once the model has answered a trial request, or raise SetupError."""
        self._worker = ChildProcess(worker.main, title=self._name)
        self._worker.send(load)  # as an argument, a large one would block this thread until the child had started
        logger.info("Loading %s in process %s", self._name, self._worker.pid)
        try:
            if isinstance(report := await self._wait_for_load(), LoadFailure):
                raise SetupError(report.message)
        except BaseException:
            await self._worker.kill()
            raise
        self.scheduler = Scheduler(report, self._server.max_queue_size, self._worker.send)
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

    async def _wait_for_load(self) -> Limits | LoadFailure:
        """Compiling may take any time, but a worker that uses no CPU at all is stuck, as in a driver."""
        while True:
            cpu_before = self._worker.cpu_seconds()
            try:
                async with asyncio.timeout(self._period):
                    report: Limits | LoadFailure = await self._worker.receive()
                    return report
            except ChildExited as ending:
                return LoadFailure(f"the worker {ending} while loading. The machine may lack memory for it.")
            except TimeoutError:
                if self._worker.cpu_seconds() == cpu_before:
                    return LoadFailure(f"the worker made no progress for {self._period:g} s while loading.")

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
                step = await self._worker.receive()
                self._heard.set()
                self.cache_use = step.cache_use
                for job, output in step.outputs:
                    self.scheduler.receive(job, output)
        except ChildExited as ending:
            return f"its worker {ending}"

    async def _wait_for_hang(self) -> str:
        """A worker hangs if it is silent and idle for one period, or silent though busy for many."""
        silent_periods = 0
        while True:
            self._heard.clear()
            cpu_before = self._worker.cpu_seconds()
            await asyncio.sleep(self._period)
            silent_periods = 0 if self._heard.is_set() else silent_periods + 1
            is_busy = self._worker.cpu_seconds() - cpu_before > _BUSY_SHARE * self._period
            if silent_periods >= (_BUSY_PATIENCE if is_busy else 1):
                return f"its worker made no progress for {silent_periods * self._period:g} s"

    async def _wait_for_overwrite(self) -> str:
        await self._overwritten.wait()
        return "its weights were overwritten while in use"

    def _unavailable(self) -> Unavailable:
        return Unavailable(f"The model {self._name} cannot answer: {self.fault}.", code="model_unavailable")


def _maps_any(pid: int | None, files: Sequence[Path]) -> bool:
    try:
        mapped = {region.path for region in psutil.Process(pid).memory_maps()}
    except (psutil.Error, AttributeError):  # macOS does not tell
        return True
    return any(str(file.resolve()) in mapped for file in files)
