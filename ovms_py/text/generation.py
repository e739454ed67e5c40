"""A reply under way: the choices of one request, read as one stream of events."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from io_processing.prompt import Prompt
from ovms_py.processor import Processor
from ovms_py.text.choice import Choice
from ovms_py.text.request import ChoiceEvent, Finished

_READ_AHEAD = 64  # events; for a slow client, the rest wait as ids, which take less memory


class Generation:
    """Yields (choice index, event)."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.prompts: list[Prompt] = []
        self.choices: list[Choice] = []  # numbered through, in the order of the prompts
        self.finished: dict[int, Finished] = {}
        self._readers: list[asyncio.Task[None]] = []
        self._events: asyncio.Queue[tuple[int, ChoiceEvent | Exception]] = asyncio.Queue(_READ_AHEAD)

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
        return sum(end.completion_tokens for end in self.finished.values())

    @property
    def reasoning_tokens(self) -> int:
        return sum(end.reasoning_tokens for end in self.finished.values())

    def add(self, prompt: Prompt, choices: Sequence[Choice]) -> None:
        self.prompts.append(prompt)
        for choice in choices:
            self._readers.append(asyncio.create_task(self._read(len(self.choices), choice)))
            self.choices.append(choice)

    async def __aiter__(self) -> AsyncIterator[tuple[int, ChoiceEvent]]:
        while len(self.finished) < len(self.choices):
            index, event = await self._events.get()
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Finished):
                self.finished[index] = event
            self.choices[index].meter.responses += 1
            yield index, event

    def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        for choice in reversed(self.choices):  # or each would make room for the next to start
            choice.close()

    async def _read(self, index: int, choice: Choice) -> None:
        try:
            async for event in choice.events():
                await self._events.put((index, event))
        except Exception as error:
            await self._events.put((index, error))
