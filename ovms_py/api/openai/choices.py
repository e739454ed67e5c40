"""What chat completions and text completions share: a reply that is a list of choices."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from pydantic import Field
from typing_extensions import TypedDict

from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.streaming import SSE
from ovms_py.api.http.wire import Json, new_id
from ovms_py.api.openai.errors import error_body
from ovms_py.api.replying import Reply
from ovms_py.errors import RequestError
from ovms_py.text.request import ChoiceEvent

SSE_UNTIL_DONE = replace(SSE, end=b"data: [DONE]\n\n")


class StreamOptions(RequestModel):
    include_usage: bool = Field(default=False, description="End with a chunk that has `usage` and no choices.")


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]


class Head(TypedDict):
    """What a reply and each of its chunks begin with."""

    id: str
    created: int
    model: str


class ChoicesReply(Reply):
    framing = SSE_UNTIL_DONE
    id_prefix: str
    chunk_object: str

    def __init__(self, model: str, options: StreamOptions, *, logprobs: bool) -> None:
        self.head: Head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._include_usage = options.include_usage
        self._wants_logprobs = logprobs
        self._logprobs: dict[int, list[Json]] = defaultdict(list)
        self._logprobs_sent: dict[int, int] = defaultdict(int)

    @abstractmethod
    def deltas(self, index: int, event: ChoiceEvent) -> Iterable[Json]:
        """What the chunks of this event add to the choice. That of Finished holds the `finish_reason`."""

    @abstractmethod
    def scored_tokens(self, index: int, event: ChoiceEvent) -> Iterable[Json]:
        """An entry for each token whose logprob the event tells."""

    @abstractmethod
    def logprobs(self, entries: list[Json]) -> Json: ...

    def add(self, index: int, event: ChoiceEvent) -> Iterator[Json]:
        self._logprobs[index] += self.scored_tokens(index, event)
        for delta in self.deltas(index, event):
            # A token's text may be held back or be no text at all, so its logprob goes with the next chunk.
            unsent = self._logprobs[index][self._logprobs_sent[index] :]
            self._logprobs_sent[index] += len(unsent)
            logprobs = self.logprobs(unsent) if unsent else None
            choice = {"index": index, **delta, "logprobs": logprobs}
            finishes = choice.setdefault("finish_reason", None) is not None
            is_last = (
                finishes and len(self.generation.finished) == len(self.generation.choices) and not self._include_usage
            )
            yield self._chunk([choice]) | (self.verbose() if is_last else {})

    def end(self) -> Iterator[Json]:
        if self._include_usage:
            yield self._chunk([]) | {"usage": self.usage()} | self.verbose()

    def fail(self, error: RequestError) -> Iterator[Json]:
        yield dict(error_body(error))

    def all_logprobs(self, index: int) -> Json | None:
        return self.logprobs(self._logprobs[index]) if self._wants_logprobs else None

    def usage(self) -> CompletionUsage:
        used = self.generation
        return {
            "prompt_tokens": used.prompt_tokens,
            "completion_tokens": used.completion_tokens,
            "total_tokens": used.prompt_tokens + used.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": used.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
        }

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self.head, "object": self.chunk_object, "choices": choices}
