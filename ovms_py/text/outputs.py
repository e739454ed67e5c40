"""The engine's outputs for one choice, from whichever job is writing it."""

import asyncio
from collections.abc import Sequence
from functools import partial

from ovms_py.engine.protocol import Generate, Limits, Tokens
from ovms_py.engine.scheduler import Delivery, Job
from ovms_py.engine.supervisor import Engine
from ovms_py.errors import RequestError
from ovms_py.serving.metrics import RequestMeter


class Outputs:
    """Ids wait here until they are read, so a slow reader holds up nobody."""

    def __init__(self, engine: Engine, meter: RequestMeter) -> None:
        self.meter = meter
        self._engine = engine
        self._job: Job | None = None  # the first choice of a beam search has it
        self._queue: asyncio.Queue[Delivery] = asyncio.Queue()

    @property
    def limits(self) -> Limits:
        return self._engine.scheduler.limits

    @classmethod
    def submit(cls, tasks: Sequence[Generate], engine: Engine, meter: RequestMeter) -> list["Outputs"]:
        """Start a request's tasks, and give the outputs of each choice. Raises Overloaded."""
        groups = [[cls(engine, meter) for _ in range(task.choices)] for task in tasks]
        jobs = [Job(task, partial(_deliver, group)) for task, group in zip(tasks, groups, strict=True)]
        if tasks[0].max_tokens or tasks[0].sampling.prompt_logprobs:
            engine.available().submit(*jobs)
            for job, group in zip(jobs, groups, strict=True):
                group[0]._job = job
        else:
            for job in jobs:
                for choice in range(tasks[0].choices):
                    job.deliver(Tokens((), finish="length", choice=choice))
        return [outputs for group in groups for outputs in group]

    def switch(self, task: Generate) -> None:
        """Go on with another task. What the last one wrote and nobody has read is dropped."""
        assert self._job
        scheduler, last = self._engine.available(), self._job
        self._job, self._queue = Job(task, self.put), asyncio.Queue()
        scheduler.switch(last, self._job)

    def cancel(self) -> None:
        if self._job:
            self._engine.scheduler.cancel(self._job)

    def put(self, output: Delivery) -> None:
        if isinstance(output, Tokens):
            self.meter.count_output(len(output.ids), output.cached)
        self._queue.put_nowait(output)

    async def next(self) -> Tokens:
        if not self._queue.empty():
            await asyncio.sleep(0)  # a backlog must not keep the event loop to itself
        output = await self._queue.get()
        if isinstance(output, RequestError):
            raise output
        assert isinstance(output, Tokens)
        return output


def _deliver(group: Sequence[Outputs], output: Delivery) -> None:
    """Only a beam search has more than one choice to a job."""
    for outputs in [group[output.choice]] if isinstance(output, Tokens) else group:
        outputs.put(output)
