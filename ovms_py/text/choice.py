"""One choice of a reply: token ids in, events out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from io_processing import Content, Event, OutputParser, ToolCall
from io_processing.vocabulary import TextDecoder, Vocabulary
from ovms_py.engine.protocol import Tokens
from ovms_py.text.request import Finished, Request, TokenLogprob
from ovms_py.text.stop_strings import StopStrings

ChoiceEvent = Event | TokenLogprob | Finished


class PlainText:
    """Stands where the parser would, for a reply that is all content."""

    reasoning_tokens = 0

    def __init__(self, decoder: TextDecoder) -> None:
        self._decoder = decoder

    def feed(self, ids: Sequence[int]) -> list[Event]:
        return [Content(self._decoder.feed(ids))]

    def finish(self, *, cut: bool) -> list[Event]:
        return [Content(self._decoder.finish())]


class Choice:
    def __init__(self, request: Request, reader: OutputParser | PlainText, vocabulary: Vocabulary) -> None:
        self.reader = reader
        self.tokens: list[int] = []
        self.finished = False
        self._request, self._vocabulary = request, vocabulary
        self._stops = StopStrings(request.stop, include=request.include_stop)
        self._has_called = False

    def feed(self, output: Tokens) -> Iterator[ChoiceEvent]:
        # A token at a time, so that where the reply stops does not depend on how the engine grouped them.
        for position, token in enumerate(output.ids):
            self.tokens.append(token)
            if output.logprobs:
                yield TokenLogprob(self._vocabulary.piece(token), output.logprobs[position])
            if token not in self._request.sampling.stop_token_ids:
                yield from self._filter(self.reader.feed([token]))
            if self._has_stopped:
                yield self._finish("stop")
                return
        if output.finish:
            yield from self._filter(self.reader.finish(cut=output.finish == "length"))
            yield from _content(self._stops.flush())
            yield self._finish("stop" if self._stops.found else output.finish)

    @property
    def _has_stopped(self) -> bool:
        return self._stops.found is not None or (self._has_called and not self._request.parallel_tool_calls)

    def _filter(self, events: Iterable[Event]) -> Iterator[ChoiceEvent]:
        """Stop strings apply to content alone."""
        for event in events:
            if self._has_stopped:
                return
            if isinstance(event, Content):
                yield from _content(self._stops.feed(event.text))
            else:
                yield from _content(self._stops.flush())
                self._has_called |= isinstance(event, ToolCall)
                yield event

    def _finish(self, reason: Literal["stop", "length"]) -> Finished:
        self.finished = True
        return Finished(
            "tool_calls" if reason == "stop" and self._has_called else reason,
            completion_tokens=len(self.tokens),
            reasoning_tokens=self.reader.reasoning_tokens,
            stop_string=self._stops.found,
            tokens=self.tokens,
            broken_calls=self.reader.counts.broken if isinstance(self.reader, OutputParser) else 0,
        )


def _content(text: str) -> list[Content]:
    return [Content(text)] if text else []
