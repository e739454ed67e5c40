"""Reads what the model writes in one turn: token ids in, events out."""

from collections.abc import Iterable, Iterator, Sequence

from io_processing import CallStart, Content, Event, OutputParser, PiecewiseParser, ToolCall
from io_processing.output.pieces import CallProgress
from io_processing.prompt import Prompt
from io_processing.vocabulary import TextDecoder
from ovms_py.processor import Processor
from ovms_py.text.request import Request


class PlainText:
    """Stands where the parser would, for a reply that is all content."""

    reasoning_tokens, is_reasoning, counts = 0, False, None

    def __init__(self, decoder: TextDecoder) -> None:
        self._decoder = decoder

    def feed(self, ids: Sequence[int]) -> list[Event]:
        return [Content(self._decoder.feed(ids))]

    def finish(self, *, cut: bool) -> list[Event]:
        return [Content(self._decoder.finish())]


class StopStrings:
    """Cuts text at a stop string, without ever letting a part of one through."""

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._include = include
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that is now safe to send."""
        text, self._held = self._held + text, ""
        # The first to be complete wins, as it would if the text came a character at a time.
        if matches := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start, self.found = min(matches)
            return text[: end if self._include else start]
        safe = min((_start_of_unfinished(stop, text) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _start_of_unfinished(stop: str, text: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


class TurnReader:
    """The parser that suits a request, and the request's own reasons to stop."""

    def __init__(self, request: Request, prompt: Prompt, processor: Processor, *, guided: bool) -> None:
        self._request = request
        self.parser: OutputParser | PiecewiseParser | PlainText
        if prompt.handover and request.skip_special_tokens:
            in_pieces = any(request.streams_arguments_of(tool.name) for tool in prompt.tools)
            self.parser = (PiecewiseParser if in_pieces else OutputParser)(
                processor.output_format,
                prompt.handover,
                prompt.tools,
                guided=guided,
                prefill=prompt.prefill,
                withheld=request.withheld_tools,
            )
        else:
            continues = prompt.prefill or not prompt.handover
            self.parser = PlainText(
                TextDecoder(processor.vocabulary, skip_special=request.skip_special_tokens, continues=continues)
            )
        self.stops = StopStrings(request.stop, include=request.include_stop)
        self.text_end = 0  # how many tokens it had read when it last found reasoning or content
        self._read = 0
        self._has_called = False
        self._shows_progress = False  # of the call that started last

    @property
    def has_stopped(self) -> bool:
        return self.stops.found is not None or (self._has_called and not self._request.parallel_tool_calls)

    def feed(self, token: int) -> Iterator[Event | CallProgress]:
        self._read += 1
        if token not in self._request.sampling.stop_token_ids:
            reasoned = self.parser.reasoning_tokens
            events = self.parser.feed([token])
            yield from self._filter(events)
            if self.parser.reasoning_tokens > reasoned or any(isinstance(event, Content) for event in events):
                self.text_end = self._read

    def finish(self, *, cut: bool) -> Iterator[Event | CallProgress]:
        yield from self._filter(self.parser.finish(cut=cut))
        yield from _content(self.stops.flush())

    def _filter(self, events: Iterable[Event | CallProgress]) -> Iterator[Event | CallProgress]:
        """Stop strings apply to content alone."""
        for event in events:
            if self.has_stopped:
                return
            if isinstance(event, CallStart):
                self._shows_progress = self._request.streams_arguments_of(event.name)
            if isinstance(event, Content):
                yield from _content(self.stops.feed(event.text))
            elif self._shows_progress or not isinstance(event, CallProgress):
                yield from _content(self.stops.flush())
                self._has_called |= isinstance(event, ToolCall)
                yield event


def _content(text: str) -> list[Content]:
    return [Content(text)] if text else []
