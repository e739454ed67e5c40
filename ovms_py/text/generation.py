"""A reply under way: the engine's jobs for one request, read as one stream of events."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial

from ovms_py.dialect import Prompt
from ovms_py.engine.protocol import Generate, Tokens
from ovms_py.engine.scheduler import Delivery, Job, Scheduler
from ovms_py.errors import RequestError
from ovms_py.serving.metrics import RequestMeter
from ovms_py.text.choice import Choice, ChoiceEvent


class Generation:
    """Yields (choice index, event). Ids wait here until they are read, so a slow reader holds up nobody."""

    first_token_seconds: float | None = None  # since the request began
    last_token_seconds: float | None = None

    def __init__(
        self,
        prompt: Prompt,
        tasks: Sequence[Generate],
        choices: Sequence[Choice],
        scheduler: Scheduler,
        meter: RequestMeter,
    ) -> None:
        self.prompt = prompt
        self._choices, self._scheduler, self._meter = choices, scheduler, meter
        self._outputs: asyncio.Queue[tuple[int, Delivery]] = asyncio.Queue()
        self._jobs = [Job(task, partial(self._deliver, index)) for index, task in enumerate(tasks)]
        if tasks[0].max_tokens:
            scheduler.submit(*self._jobs)
        else:
            for index in range(len(choices)):
                self._deliver(index, Tokens((), finish="length"))

    async def __aiter__(self) -> AsyncIterator[tuple[int, ChoiceEvent]]:
        while not all(choice.finished for choice in self._choices):
            if not self._outputs.empty():
                await asyncio.sleep(0)  # a backlog must not keep the event loop to itself
            job, output = await self._outputs.get()
            if isinstance(output, RequestError):
                self._meter.failed = True
                raise output
            assert isinstance(output, Tokens)
            index = job + output.choice  # either each choice has a job, or one job has them all
            choice = self._choices[index]
            if choice.finished:
                continue
            events = list(choice.feed(output))
            if choice.finished and len(self._jobs) == len(self._choices):
                self._scheduler.cancel(self._jobs[job])
            for event in events:
                self._meter.responses += 1
                yield index, event

    def cancel(self) -> None:
        self._scheduler.cancel(*self._jobs)

    def _deliver(self, job: int, output: Delivery) -> None:
        if isinstance(output, Tokens):
            self._meter.count_output(len(output.ids))
            if output.ids:
                self.last_token_seconds = self._meter.seconds
                self.first_token_seconds = self.first_token_seconds or self.last_token_seconds
        self._outputs.put_nowait((job, output))
