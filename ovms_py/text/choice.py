"""One choice of a reply: token ids in, events out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from io_processing import CallStart, Content, Event, OutputParser, PiecewiseParser, ToolCall
from io_processing.output.pieces import CallProgress
from io_processing.prompt import Prompt
from io_processing.vocabulary import TextDecoder
from ovms_py.engine.protocol import Tokens, TopLogprobs
from ovms_py.processor import Processor
from ovms_py.serving.metrics import RequestMeter
from ovms_py.text.request import Finished, PromptLogprobs, Request, TokenLogprob

ChoiceEvent = Event | CallProgress | PromptLogprobs | TokenLogprob | Finished


class PlainText:
    """Stands where the parser would, for a reply that is all content."""

    reasoning_tokens, counts = 0, None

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


class Choice:
    def __init__(
        self, request: Request, prompt: Prompt, processor: Processor, meter: RequestMeter, *, guided: bool
    ) -> None:
        self.meter = meter
        self._request, self._vocabulary = request, processor.vocabulary
        self._reader: OutputParser | PiecewiseParser | PlainText
        if prompt.handover and request.skip_special_tokens:
            in_pieces = any(request.streams_arguments_of(tool.name) for tool in prompt.tools)
            self._reader = (PiecewiseParser if in_pieces else OutputParser)(
                processor.output_format,
                prompt.handover,
                prompt.tools,
                guided=guided,
                prefill=prompt.prefill,
                withheld=request.withheld_tools,
            )
        else:
            continues = prompt.prefill or not prompt.handover
            self._reader = PlainText(
                TextDecoder(processor.vocabulary, skip_special=request.skip_special_tokens, continues=continues)
            )
        self.call_counts = self._reader.counts
        self._tokens: list[int] = []
        self._unscored_prompt = prompt.ids if request.sampling.prompt_logprobs else ()
        self._stops = StopStrings(request.stop, include=request.include_stop)
        self._has_called = False
        self._shows_progress = False  # of the call that started last

    def feed(self, output: Tokens) -> Iterator[ChoiceEvent]:
        if prompt := self._unscored_prompt:
            self._unscored_prompt = ()
            scores = zip(prompt[1:], output.prompt_logprobs, strict=False)
            yield PromptLogprobs(self._vocabulary.piece(prompt[0]), [self._scored(one, *its) for one, its in scores])
        # A token at a time, so that where the reply stops does not depend on how the engine grouped them.
        for position, token in enumerate(output.ids):
            self._tokens.append(token)
            if output.logprobs:
                top = output.top_logprobs[position] if output.top_logprobs else ()
                yield self._scored(token, output.logprobs[position], top)
            if token not in self._request.sampling.stop_token_ids:
                yield from self._filter(self._reader.feed([token]))
            if self._has_stopped:
                yield self._finish("stop")
                return
        if output.finish:
            yield from self._filter(self._reader.finish(cut=output.finish == "length"))
            yield from _content(self._stops.flush())
            yield self._finish("stop" if self._stops.found else output.finish)

    def _scored(self, token: int, logprob: float, top: TopLogprobs = ()) -> TokenLogprob:
        return TokenLogprob(self._vocabulary.piece(token), logprob, [self._scored(*other) for other in top])

    @property
    def _has_stopped(self) -> bool:
        return self._stops.found is not None or (self._has_called and not self._request.parallel_tool_calls)

    def _filter(self, events: Iterable[Event | CallProgress]) -> Iterator[ChoiceEvent]:
        """Stop strings apply to content alone."""
        for event in events:
            if self._has_stopped:
                return
            if isinstance(event, CallStart):
                self._shows_progress = self._request.streams_arguments_of(event.name)
            if isinstance(event, Content):
                yield from _content(self._stops.feed(event.text))
            elif self._shows_progress or not isinstance(event, CallProgress):
                yield from _content(self._stops.flush())
                self._has_called |= isinstance(event, ToolCall)
                yield event

    def _finish(self, reason: Literal["stop", "length"]) -> Finished:
        return Finished(
            "tool_calls" if reason == "stop" and self._has_called else reason,
            reasoning_tokens=self._reader.reasoning_tokens,
            stop_string=self._stops.found,
            tokens=self._tokens,
        )


def _content(text: str) -> list[Content]:
    return [Content(text)] if text else []
