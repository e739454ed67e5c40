"""One choice of a reply: the model's turn, and the hidden ones in which it mends its calls or its answer."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace

from io_processing import Content, Reasoning, ToolCall
from io_processing.conversation import Conversation, Message
from io_processing.grammar.response_format import loose_schema
from io_processing.validation import Breach, json_breaches
from ovms_py.errors import InvalidRequest, RequestError
from ovms_py.processor import Processor
from ovms_py.text.grammar.guide import Guide
from ovms_py.text.outputs import Outputs
from ovms_py.text.request import ChoiceEvent, Finished, Request, TokenLogprob
from ovms_py.text.retries import CallReview, with_correction
from ovms_py.text.turn import Turn, TurnPlan

_log = logging.getLogger(__name__)

Planner = Callable[[Request], Awaitable[list[TurnPlan]]]


class SchemaBreach(RequestError):
    """The request was sound, but the model's answer is of no use to it."""

    status = 422

    def __init__(self, found: Sequence[Breach]) -> None:
        message = (
            f"The model's answer does not fit the schema. {' '.join(one.message for one in found)} "
            "Say so in the prompt, try again, or simplify the schema."
        )
        super().__init__(message, param="response_format", code="answer_breaks_schema")


class Choice:
    def __init__(self, plan: TurnPlan, outputs: Outputs, processor: Processor, guide: Guide, planner: Planner) -> None:
        self.meter = outputs.meter
        self.turns = [Turn(plan, outputs, processor, guide)]  # all but the first are retries
        self.review = CallReview(plan.prompt.tools, plan.request.unchecked_tools)
        self._first, self._outputs, self._processor, self._guide = plan, outputs, processor, guide
        self._planner = planner
        self._said: list[Content | Reasoning] = []  # in the last turn
        self._call_retries = 0

    async def events(self) -> AsyncIterator[ChoiceEvent]:
        first = self.turns[0]
        async for event in self._with_checked_answer() if self._first.needs_check else self._with_mended_calls():
            yield event
        assert first.end
        yield Finished(
            "tool_calls" if first.end == "stop" and self.review.has_sent else first.end,
            completion_tokens=self._spent,
            reasoning_tokens=self._reasoned,
            stop_string=first.reader.stops.found,
            tokens=first.tokens,
        )

    def close(self) -> None:
        self._outputs.cancel()
        counts = [turn.reader.parser.counts for turn in self.turns if turn.reader.parser.counts]
        if counts:
            self.meter.count_calls(
                retries=self._call_retries,
                parsed=sum(count.parsed for count in counts),
                repaired=sum(count.repaired for count in counts),
                broken=sum(count.broken for count in counts),
                breach=len(self.review.faulty),
                replaced=self.review.replaced,
                withheld=bool(self.turns[0].withheld),
            )

    @property
    def _spent(self) -> int:
        return sum(turn.spent for turn in self.turns)

    @property
    def _reasoned(self) -> int:
        return sum(turn.reader.parser.reasoning_tokens for turn in self.turns)

    async def _with_mended_calls(self) -> AsyncIterator[ChoiceEvent]:
        (first,), request, retries = self.turns, self._first.request, self._first.aids.retries
        async for event in first.events():
            if isinstance(event, Content | Reasoning) and retries:
                self._said.append(event)
            if isinstance(event, ToolCall):
                may_hold = bool(retries) and not request.streams_arguments_of(event.name)
                if not self.review.admits(event, may_hold=may_hold):
                    continue
            yield event
        if self.review.is_holding and first.end == "stop":
            try:
                async for event in self._retries():
                    yield event
            except RequestError as error:  # such as a context that is full; the first try stands
                _log.info("A tool call could not be retried: %s", error.code or type(error).__name__)
        for call in self.review.give_up():
            yield call

    async def _retries(self) -> AsyncIterator[ChoiceEvent]:
        """Their words reach the client only if the model answers in words alone."""
        has_spoken = bool(self._text(Content))
        while self.review.is_holding and self._may_retry:
            last = self.turns[-1].plan.request
            assert isinstance(last.prompt, Conversation)
            said = Message("assistant", self._text(Content), self._text(Reasoning))
            turn = await self._start_retry(replace(last, prompt=self.review.with_feedback(last.prompt, said)))
            self._call_retries += 1
            async for event in turn.events():
                if isinstance(event, Content | Reasoning):
                    self._said.append(event)
                elif isinstance(event, TokenLogprob) or (
                    isinstance(event, ToolCall) and self.review.admits_again(event)
                ):
                    yield event
                    if not self.review.is_holding:
                        self._outputs.cancel()
                        return
            counts, words = turn.reader.parser.counts, self._text(Content).strip()
            if turn.end == "length" or turn.reader.stops.found:
                return
            for call in self.review.end_retry():
                yield call
            if words and counts and not (counts.parsed or counts.broken) and self.review.yields_to(words):
                yield Content("\n\n" * has_spoken + words)

    async def _with_checked_answer(self) -> AsyncIterator[ChoiceEvent]:
        """The answer is held until it is known to fit. One that was cut goes out as it is, and ends with `length`."""
        answer: list[ChoiceEvent] = []
        async for event in self._with_mended_calls():
            if isinstance(event, Content | TokenLogprob):
                answer.append(event)
            else:
                yield event
        if self.turns[0].end == "stop" and (_content(answer).strip() or not self.review.has_sent):
            answer = await self._fitting(answer)
        for event in answer:
            yield event

    async def _fitting(self, answer: list[ChoiceEvent]) -> list[ChoiceEvent]:
        """That answer, or a retry's. Raises SchemaBreach."""
        schema = loose_schema(self._first.request.response_format)
        while found := await asyncio.to_thread(json_breaches, _content(answer), schema, exact=True):
            last = self.turns[-1].plan.request
            if not (self._may_retry and isinstance(last.prompt, Conversation)):  # a bare text takes no feedback
                raise SchemaBreach(found)
            conversation = with_correction(last.prompt, Message("assistant", _content(answer)), found)
            try:
                turn = await self._start_retry(replace(last, prompt=conversation, tool_choice="none"))
            except InvalidRequest as error:  # such as a context that is full
                raise SchemaBreach(found) from error
            answer = [event async for event in turn.events() if isinstance(event, Content | TokenLogprob)]
            if turn.end == "length":
                raise SchemaBreach(found)
        return answer

    @property
    def _may_retry(self) -> bool:
        return len(self.turns) <= self._first.aids.retries and self._spent < self._first.task.max_tokens

    async def _start_retry(self, request: Request) -> Turn:
        first = self._first
        sampling = replace(request.sampling, min_tokens=0, seed=first.task.seed + self._spent)
        (plan,) = await self._planner(
            replace(request, sampling=sampling, n=1, stream=False, min_tool_call_probability=0)
        )
        task = replace(plan.task, max_tokens=min(plan.task.max_tokens, first.task.max_tokens - self._spent))
        budget = first.aids.thinking_budget
        aids = replace(plan.aids, thinking_budget=budget if budget < 0 else max(0, budget - self._reasoned))
        self._outputs.switch(task)
        self.turns.append(Turn(replace(plan, task=task, aids=aids), self._outputs, self._processor, self._guide))
        self._said.clear()
        return self.turns[-1]

    def _text(self, kind: type[Content | Reasoning]) -> str:
        return "".join(event.text for event in self._said if isinstance(event, kind))


def _content(events: Sequence[ChoiceEvent]) -> str:
    return "".join(event.text for event in events if isinstance(event, Content))
