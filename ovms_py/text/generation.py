"""A reply under way: the engine's jobs for one request, read as one stream of events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from io_processing.prompt import Prompt
from ovms_py.engine.protocol import Generate, Tokens
from ovms_py.engine.scheduler import Delivery, Job, Scheduler
from ovms_py.errors import RequestError
from ovms_py.processor import Processor
from ovms_py.text.choice import Choice, ChoiceEvent
from ovms_py.text.request import Finished


class Generation:
    """Yields (choice index, event). Ids wait here until they are read, so a slow reader holds up nobody."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.prompts: list[Prompt] = []
        self.choices: list[Choice] = []  # numbered through, in the order of the prompts
        self.finished: dict[int, Finished] = {}
        self._cancels: dict[int, Callable[[], None]] = {}  # of each job, by its first choice
        self._outputs: asyncio.Queue[tuple[int, Delivery]] = asyncio.Queue()

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt tokens were in the prefix cache."""
        return sum(meter.cached_tokens for meter in {choice.meter for choice in self.choices})

    @property
    def first_token_seconds(self) -> float | None:
        """Of the first prompt, since its request began."""
        meter = self.choices[0].meter
        return meter.first_token_at and meter.first_token_at - meter.started

    @property
    def last_token_seconds(self) -> float | None:
        meter = self.choices[0].meter
        return meter.last_token_at and meter.last_token_at - meter.started

    @property
    def completion_tokens(self) -> int:
        return sum(len(end.tokens) for end in self.finished.values())

    @property
    def reasoning_tokens(self) -> int:
        return sum(end.reasoning_tokens for end in self.finished.values())

    def start(self, prompt: Prompt, tasks: Sequence[Generate], choices: Sequence[Choice], scheduler: Scheduler) -> None:
        """Either each choice has a task, or one task has them all."""
        jobs = {first: Job(task, partial(self._deliver, first)) for first, task in enumerate(tasks, len(self.choices))}
        self.prompts.append(prompt)
        self.choices += choices
        if tasks[0].max_tokens or tasks[0].sampling.prompt_logprobs:
            scheduler.submit(*jobs.values())
            self._cancels |= {first: partial(scheduler.cancel, job) for first, job in jobs.items()}
        else:
            for index in range(len(self.choices) - len(choices), len(self.choices)):
                self._deliver(index, Tokens((), finish="length"))

    async def __aiter__(self) -> AsyncIterator[tuple[int, ChoiceEvent]]:
        while len(self.finished) < len(self.choices):
            if not self._outputs.empty():
                await asyncio.sleep(0)  # a backlog must not keep the event loop to itself
            first, output = await self._outputs.get()
            if isinstance(output, RequestError):
                raise output
            assert isinstance(output, Tokens)
            index = first + output.choice
            for event in () if index in self.finished else self.choices[index].feed(output):
                if isinstance(event, Finished):
                    self.finished[index] = event
                    if not output.finish:  # a stop string or the one allowed call has ended it
                        self._cancels[first]()
                self.choices[index].meter.responses += 1
                yield index, event

    def close(self) -> None:
        for cancel in reversed(self._cancels.values()):  # or each would make room for the next to start
            cancel()
        for choice in self.choices:
            if counts := choice.call_counts:
                choice.meter.count_calls(counts.parsed, counts.repaired, counts.broken)

    def _deliver(self, first: int, output: Delivery) -> None:
        if isinstance(output, Tokens):
            self.choices[first].meter.count_output(len(output.ids), output.cached)
        self._outputs.put_nowait((first, output))
