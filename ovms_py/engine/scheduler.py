"""Which jobs the worker runs now, and which wait for the KV cache.

Left to compete for the KV cache, jobs are dropped by the engine, even in mid-reply. So a job starts only once the
cache that it can use is reserved. Most requests allow a far longer reply than they get, so a large max_tokens is
reserved in parts. A reply that fills its KV reservation pauses: it is preempted, and goes on as a new prompt ahead of
the queue. One that cannot pause, and was given no limit, runs on while its reservation grows.

One background job may run while there is no other. It has no place in the queue, and any other job ends it.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ovms_py.engine.protocol import Cancel, Failure, Generate, Limits, Output, PartialText, Start, Task, Tokens
from ovms_py.errors import Overloaded, RequestError

_RESERVATIONS_IN_CACHE = 32
_LEAST_GROWTH = 256  # tokens; half of it covers those that are written and not yet reported

Delivery = Output | RequestError


def _slack(limits: Limits) -> int:
    """In tokens a sequence: a part-filled cache block, and draft tokens."""
    return limits.block_tokens + limits.max_speculated


def longest_reply(limits: Limits, prompt_tokens: int, beams: int) -> int | None:
    """The longest reply that fits the cache when it runs alone, or None if any does."""
    if limits.cache_tokens is None:
        return None
    room = (limits.cache_tokens - prompt_tokens) // beams - _slack(limits)
    if limits.cache_grows and (for_each := limits.cache_tokens // beams - _slack(limits)) < 2 * prompt_tokens:
        room = for_each - prompt_tokens  # see Generate.grows_cache_by
    return None if limits.max_kv_per_reply and limits.max_kv_per_reply <= room else room


def can_pause(task: Generate, limits: Limits) -> bool:
    """A grammar, beams and these penalties have state that a prompt cannot carry."""
    sampling = task.sampling
    has_state = task.grammar or sampling.best_of > 1 or sampling.penalises_reply
    return limits.cache_tokens is not None and not (has_state or limits.max_prompt or limits.max_kv_per_reply)


def grows(task: Task, limits: Limits) -> bool:
    """Whether it reserves cache as it writes. A beam search shows nothing until it ends."""
    if not isinstance(task, Generate) or limits.cache_tokens is None or limits.max_kv_per_reply:
        return False
    return task.sampling.max_tokens is None and task.sampling.best_of == 1 and not can_pause(task, limits)


@dataclass(eq=False)
class Job:
    """`deliver` is called for each output, and must not block."""

    task: Task
    deliver: Callable[[Delivery], None]
    written: list[int] = field(default_factory=list)
    number: int = -1  # as the worker knows it; each reservation has a new one
    reserved: int = 0


class Scheduler:
    def __init__(self, limits: Limits, max_waiting: int, send: Callable[[Start | Cancel], None]) -> None:
        self.limits = limits
        self.waiting: deque[Job] = deque()
        self.running: dict[int, Job] = {}
        self.background: Job | None = None
        self.cached_so_far = 0  # tokens that jobs have added to the KV cache, evicted or not
        self._max_waiting = max_waiting
        self._send = send
        self._numbers = itertools.count()

    def check_queue(self) -> None:
        """Refuse a request before any work is spent on it, if it could only join a full queue."""
        if self.waiting and len(self.waiting) >= self._max_waiting:
            raise self._overloaded()

    def submit(self, *jobs: Job) -> None:
        """Take all of one request's jobs, or none."""
        self.check_queue()
        self.enqueue(*jobs)
        if not self._max_waiting and jobs[0] in self.waiting:
            self.cancel(*jobs)
            raise self._overloaded()

    def enqueue(self, *jobs: Job) -> None:
        """Take more jobs of a request that is under way, however long the queue."""
        self.waiting.extend(jobs)
        self._admit()

    def switch(self, last: Job, job: Job) -> None:
        """`job` goes on with the reply of `last`, and so comes before the queue."""
        self.waiting.appendleft(job)
        self.cancel(last)

    def run_in_background(self, job: Job) -> None:
        """`job` writes one token. It gets Overloaded if there is another job, or as soon as one comes."""
        if self.running or self.waiting or self.background:
            job.deliver(self._overloaded())
            return
        self.background, job.number = job, next(self._numbers)
        self._send(Start(job.number, job.task))

    def job(self, number: int) -> Job | None:
        """The one that the worker runs under this number, unless it has ended or is cancelled."""
        return self.background if self.background and self.background.number == number else self.running.get(number)

    def cancel(self, *jobs: Job) -> None:
        for job in jobs:
            if job is self.background:
                self._end_background()
            elif self.running.pop(job.number, None):
                self._send(Cancel(job.number))
            elif job in self.waiting:
                self.waiting.remove(job)
        self._admit()

    def receive(self, number: int, output: Output) -> None:
        job = self.job(number)
        if job is None:  # cancelled while this was on its way
            return
        ended = not isinstance(output, PartialText)
        if isinstance(output, Tokens) and isinstance(job.task, Generate):
            self.cached_so_far += len(output.ids) + (0 if job.written else len(job.task.prompt) - output.cached)
            job.written += output.ids
            ended = output.finish is not None and output.choice == job.task.choices - 1
            if (
                output.finish == "length"
                and len(job.written) < job.task.max_tokens
                and can_pause(job.task, self.limits)
            ):
                output = replace(output, finish=None)
                self.waiting.appendleft(job)
        job.deliver(RequestError(output.message, code="engine_error") if isinstance(output, Failure) else output)
        if job is self.background:
            self.background = None
        elif ended:
            del self.running[number]
            self._admit()
        elif grows(job.task, self.limits):
            self._grow(job)

    def fail_all(self, error: RequestError) -> None:
        for job in (*self.running.values(), *self.waiting, *filter(None, [self.background])):
            job.deliver(error)
        self.background = None
        self.running.clear()
        self.waiting.clear()

    def _admit(self) -> None:
        """In order of arrival, so that small jobs cannot starve a large one."""
        if self.waiting:
            self._end_background()
        while self.waiting and len(self.running) < self.limits.max_running:
            job = self.waiting[0]
            task, job.reserved = self._next_reservation(job)
            if self.running and job.reserved > self._unreserved():
                return
            job.number = next(self._numbers)
            self.running[job.number] = self.waiting.popleft()
            self._send(Start(job.number, task))

    def _end_background(self) -> None:
        if job := self.background:
            self.background = None
            self._send(Cancel(job.number))
            job.deliver(self._overloaded())

    def _unreserved(self) -> int:
        return (self.limits.cache_tokens or 0) - sum(job.reserved for job in self.running.values())

    def _grow(self, job: Job) -> None:
        """Jobs that can pause make room. If there are none, the longest reply without a limit ends for its length."""
        _, job.reserved = self._next_reservation(job)
        if self._unreserved() >= 0:
            return
        while self._unreserved() < 0 and len(self.running) > 1:
            jobs = list(self.running.values())
            pausing = [one for one in jobs if isinstance(one.task, Generate) and can_pause(one.task, self.limits)]
            growing = [one for one in jobs if grows(one.task, self.limits)]
            yielding = pausing[-1] if pausing else max(growing, key=lambda one: len(one.written))
            del self.running[yielding.number]
            self._send(Cancel(yielding.number))
            if pausing:
                self.waiting.appendleft(yielding)
            else:
                yielding.deliver(Tokens((), finish="length"))
        self._admit()

    def _next_reservation(self, job: Job) -> tuple[Task, int]:
        """What the worker is to do next for `job`, and the cache tokens that this can take."""
        task, cache = job.task, self.limits.cache_tokens
        if cache is None or not isinstance(task, Generate):
            return task, 0
        if can_pause(task, self.limits):
            task = task.continued(job.written)
            # At least as long as what precedes it, so that the work stays linear even without prefix caching.
            part = max(cache // _RESERVATIONS_IN_CACHE, len(task.prompt))
            task = replace(task, max_tokens=min(part, task.max_tokens))
        kept = min(task.max_tokens, self.limits.max_kv_per_reply or task.max_tokens)
        if grows(task, self.limits):
            growth = max(cache // _RESERVATIONS_IN_CACHE, _LEAST_GROWTH)
            kept = min(kept, growth * (1 + (len(job.written) + growth // 2) // growth))
        used = len(task.prompt) + task.sampling.best_of * (kept + _slack(self.limits))
        return task, max(used, task.sampling.best_of * task.grows_cache_by) if self.limits.cache_grows else used

    def _overloaded(self) -> Overloaded:
        return Overloaded(
            f"The model is busy and its queue of {self._max_waiting} is full. Try again shortly.", code="queue_full"
        )
