"""The prompts that a model's clients keep sending, which each new worker reads again while the server is idle.

The engine cannot export its KV cache, so that is the only way to restore it. Prompts are users' data: they stay in
memory, and out of the log. `text/preamble.py` says which part of a request is kept, and how it is read.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import partial

from ovms_py.errors import RequestError
from ovms_py.serving.model import InFlight, KnownPrompt, Model

logger = logging.getLogger(__name__)

_MOST_PROMPTS, _MOST_CHARACTERS = 16, 2**22  # remembered for each model
_QUIET_SECONDS = 0.25  # a client that sends requests back to back never finds warming in its way


class IdleTime:
    """When no model of the server loads or has a request. They share its cores, so one warms at a time."""

    def __init__(self) -> None:
        self._work = InFlight()
        self._quiet_from = 0.0
        self._turn = asyncio.Lock()

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        with self._work.one_more():
            try:
                yield
            finally:
                self._quiet_from = asyncio.get_running_loop().time() + _QUIET_SECONDS

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        now = asyncio.get_running_loop().time
        async with self._turn:
            await asyncio.sleep(0)  # a step that has nothing to wait for must not keep the event loop to itself
            while self._work.count or now() < self._quiet_from:
                await self._work.wait_until_none()
                await asyncio.sleep(self._quiet_from - now())
            yield


class Warmer:
    """One slot's known prompts. It does not count as a use of the model, which unloads as if it were not there."""

    def __init__(self, idle_time: IdleTime) -> None:
        self.named: Sequence[KnownPrompt] = ()  # by the operator
        self.pending: dict[bytes, KnownPrompt] = {}  # what the present worker has yet to read, in that order
        self._used: dict[bytes, KnownPrompt] = {}  # the most recent last
        self._fatal: set[bytes] = set()  # a worker died while it read one of these, and the next might too
        self._idle_time = idle_time
        self._task: asyncio.Task[None] | None = None

    def follow(self, model: Model | None) -> None:
        """Leave the last worker, and turn to this one."""
        if self._task:
            self._task.cancel()
        self._task, self.pending = None, {}
        if model and model.can_warm:
            known = (*self.named, *reversed(self._used.values()))
            for prompt in known:
                if prompt.key not in self._fatal:
                    self.pending.setdefault(prompt.key, prompt)
            model.on_prompt = partial(self._remember, self.pending)
            self._task = asyncio.create_task(self._warm_all(model, self.pending))
        elif model and self.named:
            logger.warning("%s has no prefix cache that --warm_prompts can fill", model.settings.name)

    def forget(self) -> None:
        self.named = ()
        self._used.clear()

    def _remember(self, pending: dict[bytes, KnownPrompt], prompt: KnownPrompt) -> None:
        pending.pop(prompt.key, None)  # its request reads it
        if prompt.size > _MOST_CHARACTERS:
            return
        used = self._used
        used[prompt.key] = used.pop(prompt.key, prompt)
        while len(used) > _MOST_PROMPTS or sum(each.size for each in used.values()) > _MOST_CHARACTERS:
            del used[next(iter(used))]

    async def _warm_all(self, model: Model, pending: dict[bytes, KnownPrompt]) -> None:
        for prompt in list(pending.values()):
            try:
                async with aclosing(model.warm(prompt)) as steps:
                    while prompt.key in pending:
                        async with self._idle_time.turn():
                            if prompt.key not in pending or not await anext(steps, False):
                                pending.pop(prompt.key, None)
            except Exception as error:  # no request is waiting for this, so it must harm none
                if model.engine.fault:
                    self._fatal.add(prompt.key)
                    logger.warning("%s failed while warming a prompt, which is not tried again", model.settings.name)
                    return
                pending.pop(prompt.key, None)
                _report(model, prompt, error)


def _report(model: Model, prompt: KnownPrompt, error: Exception) -> None:
    """Without the error's message, which may quote the prompt."""
    is_refusal = isinstance(error, RequestError)
    reason = (error.code or f"invalid {error.param}") if isinstance(error, RequestError) else type(error).__name__
    level = logging.DEBUG if is_refusal and not prompt.origin else logging.WARNING
    logger.log(level, "%s did not warm %s: %s", model.settings.name, prompt.origin or "a remembered prompt", reason)
