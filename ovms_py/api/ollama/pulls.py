"""The pulls that a server runs for its clients. They take turns, as each may need most of the memory and the disk."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol

from ovms_py.errors import Conflict, InvalidRequest, Overloaded, RequestError, Unavailable
from ovms_py.progress import TICK_SECONDS, Cancelled, Phase, Progress, ProgressLog, report, watching

logger = logging.getLogger(__name__)

MOST_PULLS = 8  # running or waiting
_CLEAN_UP_SECONDS = 3  # at shutdown. A pull that is cut off instead loses nothing either


class ModelStore(Protocol):
    """The repository, as far as a client may change it. `name` is as the client wrote it."""

    def identify(self, name: str) -> str:
        """The same for all spellings of a model. Raises InvalidRequest unless the hub could have it."""

    def pull(self, name: str) -> None: ...

    def why_kept(self, name: str) -> str | None:
        """Why `delete` would refuse, as far as a quick look tells. Both raise NotFound."""

    def delete(self, name: str) -> None: ...


def in_thread(work: Callable[[], object]) -> "asyncio.Future[None]":
    """Unlike `asyncio.to_thread`, it does not keep the process from ending."""
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)


class Pull:
    def __init__(self, model: str, work: Callable[[], None], turn: threading.Semaphore) -> None:
        self.model = model
        self._log = ProgressLog()
        self._reports: deque[Progress] = deque()  # from the pull's thread, until the client gets them
        self._latest: Progress | None = None
        self._is_cancelled = False
        self._why_cancelled: RequestError | None = None
        self.ended = in_thread(lambda: self._run(work, turn))
        self.ended.add_done_callback(asyncio.Future.exception)  # or asyncio complains of one that no client is told

    async def steps(self) -> AsyncIterator[Progress]:
        """Each step, and a download's latest count a few times a second. Ends with the pull, and raises its error."""
        has_ended = False
        while not has_ended:
            await asyncio.wait([self.ended], timeout=TICK_SECONDS)
            if self._why_cancelled:
                raise self._why_cancelled
            has_ended = self.ended.done()
            batch = [self._reports.popleft() for _ in range(len(self._reports))]
            for progress in batch:
                if progress is batch[-1] or not 0 < progress.done < progress.total:
                    yield progress
        self.ended.result()

    def cancel(self, error: RequestError | None = None) -> None:
        """It stops at its next report. A client that is still there gets `error` without waiting for that."""
        if not (self._is_cancelled or self.ended.done()):
            logger.info("Stopping the pull of %s. %s", self.model, error or "Its client has left.")
        self._is_cancelled, self._why_cancelled = True, error or self._why_cancelled

    def _run(self, work: Callable[[], None], turn: threading.Semaphore) -> None:
        with suppress(Cancelled), watching(self._watch):
            while not turn.acquire(timeout=TICK_SECONDS):
                report(Progress(Phase.PREPARE, "waiting for another pull"))
            try:
                work()
            finally:
                turn.release()

    def _watch(self, progress: Progress) -> None:
        if self._is_cancelled:
            raise Cancelled
        self._log(progress)
        if progress != self._latest:
            self._latest = progress
            self._reports.append(progress)


class Pulls:
    def __init__(self, store: ModelStore) -> None:
        self.store = store
        self._turn = threading.Semaphore()
        self._pulls: set[Pull] = set()
        self._is_closed = False

    def start(self, name: str) -> Pull:
        model = self.store.identify(name)
        if self._is_closed:
            raise _shutting_down()
        if len(self._pulls) >= MOST_PULLS:
            raise Overloaded(f"{MOST_PULLS} pulls are under way or waiting. Try again when one has ended.")
        self._pulls.add(pull := Pull(model, lambda: self.store.pull(name), self._turn))
        pull.ended.add_done_callback(lambda _: self._pulls.discard(pull))
        return pull

    async def cancel(self, name: str) -> bool:
        """Ends the pulls of a model that is to be deleted. Tells whether there were any."""
        pulls = []
        with suppress(InvalidRequest):
            pulls = [pull for pull in self._pulls if pull.model == self.store.identify(name)]
        for pull in pulls:
            pull.cancel(Conflict(f"The pull of {name} was cancelled by a request to delete it."))
        if pulls:
            await asyncio.wait([pull.ended for pull in pulls])
        return bool(pulls)

    async def aclose(self) -> None:
        """A pull may take an hour, so it is not drained."""
        self._is_closed = True
        for pull in self._pulls:
            pull.cancel(_shutting_down())
        if self._pulls:
            await asyncio.wait([pull.ended for pull in self._pulls], timeout=_CLEAN_UP_SECONDS)


def _shutting_down() -> Unavailable:
    return Unavailable("The server is shutting down. Pull again later to go on.", code="shutting_down")
