"""Tries grammars out in a process that may be killed, before the serving pipeline meets them.

A grammar that XGrammar rejects breaks a batching pipeline for good, and a costly one halts all of its streams.
"""

import asyncio
import hashlib
import heapq
import itertools
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from io_processing.grammar.constraints import Fault
from io_processing.grammar.demand import Demand, Grammar
from ovms_py.engine.process import ChildExited, ChildProcess, resident_bytes
from ovms_py.errors import Overloaded, Unavailable
from ovms_py.model_files.fingerprint import Fingerprint
from ovms_py.serving.model import FilesChanged
from ovms_py.text.grammar.trial import Build, Rejection, run_trials

DEADLINE_SECONDS = 4.0
IDLE_SECONDS = 120.0
MAX_WAITING = 256
CACHE_BYTES = 16 * 2**20
_GROWTH_BYTES = 256 * 2**20  # what one grammar may add to the process
_KEPT_BYTES = 64 * 2**20  # a process that has grown by this much is replaced
_STUCK_SECONDS = 120.0  # while it starts
_STILL_SECONDS, _LEAST_SHARE = 3.0, 0.02  # after so long, a process that got less of a core is stuck
_POLL_SECONDS = 0.1
_ENTRY_BYTES = 1000
_MOST_REPORTED = 20

_log = logging.getLogger(__name__)


@dataclass(order=True)
class _Queued:
    cost: float  # of compiling it, as an estimated number of passes over the vocabulary
    arrival: int
    key: bytes = field(compare=False)
    task: Build | str = field(compare=False)
    outcome: asyncio.Future[Any] = field(compare=False)


class Preflight:
    """Runs one job at a time, the cheapest first, so that a costly schema delays another by one deadline at most.

    The process starts with the first job and ends when none has come for `idle_seconds`.
    """

    def __init__(
        self,
        model: Path,
        loaded: Fingerprint | None = None,
        *,
        deadline: float = DEADLINE_SECONDS,
        idle_seconds: float = IDLE_SECONDS,
    ) -> None:
        """`loaded` is of the files that the serving pipeline has."""
        self._model, self._deadline, self._idle_seconds = model, deadline, idle_seconds
        self._loaded = loaded
        self._cache: LRUCache[bytes, object] = LRUCache(CACHE_BYTES, _size)
        self._waiting: list[_Queued] = []
        self._arrivals = itertools.count()
        self._arrived = asyncio.Event()
        self._runner: asyncio.Task[None] | None = None
        self._child: ChildProcess | None = None
        self._memory_at_start = 0

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    async def build(self, demand: Demand, allowance: int | None) -> Grammar | Fault | Rejection:
        text = json.dumps([demand, allowance], default=vars)
        outcome: Grammar | Fault | Rejection = await self._submit(Build(demand, allowance), text, len(text) / 2000)
        return outcome

    async def compile(self, grammar: Grammar) -> Rejection | None:
        outcome: Rejection | None = await self._submit(grammar.text, grammar.text, grammar.cost)
        return outcome

    async def aclose(self) -> None:
        if self._runner:
            self._runner.cancel()
            await asyncio.wait([self._runner])
        await self._stop()
        for job in self._waiting:
            _settle(job.outcome, Unavailable("The model was unloaded."))

    async def _submit(self, task: Build | str, text: str, cost: float) -> Any:
        key = hashlib.sha256(text.encode(errors="backslashreplace")).digest()
        if key in self._cache:
            return self._cache.get(key)
        self._waiting = sorted(job for job in self._waiting if not job.outcome.done())
        job = _Queued(cost, next(self._arrivals), key, task, asyncio.get_running_loop().create_future())
        heapq.heappush(self._waiting, job)
        if len(self._waiting) > MAX_WAITING:
            _settle(max(self._waiting).outcome, Overloaded("Too many new schemas are waiting to be checked."))
        self._arrived.set()
        if not self._runner or self._runner.done():
            self._runner = asyncio.create_task(self._run())
        return await job.outcome

    async def _run(self) -> None:
        while self._waiting or self._child:
            if self._waiting:
                await self._finish(heapq.heappop(self._waiting))
                continue
            self._arrived.clear()
            try:
                await asyncio.wait_for(self._arrived.wait(), self._idle_seconds)
            except TimeoutError:
                await self._stop()

    async def _finish(self, job: _Queued) -> None:
        outcome: object = Unavailable("The model was unloaded.")
        try:
            if job.key not in self._cache and not job.outcome.done():
                self._cache[job.key] = tried = await self._try(job.task)
                _report(tried.loosened if isinstance(tried, Grammar) else ())
            outcome = self._cache.get(job.key)
        except Exception as error:
            outcome = error
        finally:
            _settle(job.outcome, outcome)
        if self._child and resident_bytes(self._child.pid) - self._memory_at_start > _KEPT_BYTES:
            await self._stop()

    async def _try(self, task: Build | str) -> object:
        for _ in range(2):  # the first exit may have had another cause
            child = self._child or await self._start()
            child.send(task)
            try:
                return await self._answer(child)
            except ChildExited:
                await self._stop()
        return Rejection("the engine crashes on its grammar")

    async def _answer(self, child: ChildProcess) -> object:
        """On a busy machine, only the time that the process was given counts. Raises Unavailable."""
        now = asyncio.get_running_loop().time  # which stands still while the machine sleeps
        started, cpu, memory = now(), child.cpu_seconds(), resident_bytes(child.pid)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    return await child.receive()
            elapsed, used = now() - started, child.cpu_seconds() - cpu
            if min(elapsed, used) > self._deadline:
                excess = f"{self._deadline:g} s"
            elif resident_bytes(child.pid) - memory > _GROWTH_BYTES:
                excess = f"{_GROWTH_BYTES >> 20} MB"
            elif elapsed > _STILL_SECONDS and used < _LEAST_SHARE * elapsed:
                await self._stop()  # an error, and no Rejection, which would be remembered against the schema
                raise Unavailable("The process that checks grammars made no progress, and is replaced. Try again.")
            else:
                continue
            await self._stop()
            return Rejection(f"it is too costly to enforce: preparing its grammar takes more than {excess}")

    async def _start(self) -> ChildProcess:
        await self._check_tokenizer()
        child = self._child = ChildProcess(run_trials, self._model, title=f"grammars for {self._model.name}")
        try:
            failure = await asyncio.wait_for(child.receive(), _STUCK_SECONDS)
        except (ChildExited, TimeoutError) as error:
            failure = Rejection(f"its process {error}" if isinstance(error, ChildExited) else "its process hangs")
        await self._check_tokenizer()  # again, as it may have changed while the process read it
        if failure:
            await self._stop()
            raise Unavailable(f"Guided generation could not start: {failure.reason}.")
        _log.debug("Checking grammars in process %s", child.pid)
        self._memory_at_start = resident_bytes(child.pid)
        return child

    async def _check_tokenizer(self) -> None:
        """A grammar that passed with another vocabulary may still break the pipeline."""
        changed = await asyncio.to_thread(self._loaded.changed) if self._loaded else ()
        if any("token" in file.name or file == self._model for file in changed):
            await self._stop()
            raise FilesChanged("The model's tokenizer has changed.")

    async def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            await child.kill()


def _size(outcome: object) -> int:
    return min(_ENTRY_BYTES + len(repr(outcome)), CACHE_BYTES)


def _report(loosened: Sequence[Fault]) -> None:
    for fault in loosened[:_MOST_REPORTED]:
        printable = "".join(character if character.isprintable() else "?" for character in str(fault))
        _log.warning("%s. That constraint is not enforced.", printable)
    if len(loosened) > _MOST_REPORTED:
        _log.warning("Nor are %d more.", len(loosened) - _MOST_REPORTED)


def _settle(future: asyncio.Future[Any], outcome: object) -> None:
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
