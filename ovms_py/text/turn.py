"""One turn of the model, which the server may steer: past its reasoning, away from a call, or out of a loop.

The engine cannot change a running reply. So the turn goes on as a new task, whose prompt the prefix cache holds.
"""

import math
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Literal

from io_processing import CallStart, Event, ToolCall
from io_processing.output.handover import read_handover
from io_processing.output.pieces import CallProgress
from io_processing.prompt import Prompt
from ovms_py.engine.protocol import Generate, Tokens, TopLogprobs
from ovms_py.processor import Processor
from ovms_py.text.grammar.guide import Guide
from ovms_py.text.outputs import Outputs
from ovms_py.text.plan import Aids
from ovms_py.text.reader import TurnReader
from ovms_py.text.request import ChoiceEvent, PromptLogprobs, Request, TokenLogprob

_LOOP_TOKENS, _LONGEST_PERIOD, _LOOP_CHECK_EVERY = 1024, 256, 32


@dataclass(frozen=True)
class WithheldCall:
    """The model began it with too little confidence."""

    name: str
    probability: float


@dataclass(frozen=True)
class TurnPlan:
    request: Request
    prompt: Prompt
    task: Generate
    aids: Aids
    needs_check: bool = False  # its grammar allows answers that break the response format's schema


class Turn:
    """`outputs` must already be those of the plan's task."""

    def __init__(self, plan: TurnPlan, outputs: Outputs, processor: Processor, guide: Guide) -> None:
        self.plan = plan
        self.tokens: list[int] = []
        self.end: Literal["stop", "length"] | None = None
        self.withheld: WithheldCall | None = None
        self._outputs, self._guide = outputs, guide
        self._format, self._vocabulary = processor.output_format, processor.vocabulary
        self._new_reader = partial(TurnReader, plan.request, plan.prompt, processor, guided=bool(plan.task.grammar))
        self.reader = self._new_reader()
        self._logprobs: list[float] = []  # of each token, if the engine gives them
        self._taken_back = 0  # tokens of the withheld call
        self._has_called = self._must_restart = False
        self._may_close_reasoning = True

    @property
    def spent(self) -> int:
        """The tokens that count against `max_tokens`."""
        return len(self.tokens) + self._taken_back

    async def events(self) -> AsyncIterator[ChoiceEvent]:
        unscored = self.plan.prompt.ids if self.plan.request.sampling.prompt_logprobs else ()
        while not self.end:
            output = await self._outputs.next()
            if unscored:
                scores = zip(unscored[1:], output.prompt_logprobs, strict=False)
                rest = [self._scored(token, *its) for token, its in scores]
                yield PromptLogprobs(self._vocabulary.piece(unscored[0]), rest)
                unscored = ()
            for event in self._read(output):
                yield event
            if self._must_restart and not self.end:
                await self._restart()
            elif self.end and not output.finish:
                self._outputs.cancel()

    def _read(self, output: Tokens) -> Iterator[ChoiceEvent]:
        # A token at a time, so that what happens does not depend on how the engine grouped them.
        for position, token in enumerate(output.ids):
            if self._is_over_budget() and not _continues_character(self._vocabulary.piece(token)):
                yield from self._close_reasoning()
                if self._must_restart:
                    return
            logprob = output.logprobs[position] if output.logprobs else 0
            if output.logprobs and self.plan.request.sampling.logprobs:
                yield self._scored(token, logprob, output.top_logprobs[position] if output.top_logprobs else ())
            yield from self._add(token, logprob)
            if self.end or self._must_restart:
                return
            if self.plan.aids.ends_loops and self._is_in_loop():
                yield from self._finish("length")
                return
        if output.finish:
            yield from self._finish(output.finish)

    def _add(self, token: int, logprob: float = 0) -> Iterator[Event | CallProgress]:
        self.tokens.append(token)
        self._logprobs.append(logprob)
        yield from self._if_confident(self.reader.feed(token))
        self._may_close_reasoning |= not self.reader.parser.is_reasoning
        if self.reader.has_stopped:
            self.end = "stop"

    def _finish(self, reason: Literal["stop", "length"]) -> Iterator[Event | CallProgress]:
        yield from self._if_confident(self.reader.finish(cut=reason == "length"))
        if not (self._must_restart or self.end):
            self.end = "stop" if self.reader.stops.found else reason

    def _scored(self, token: int, logprob: float, top: TopLogprobs = ()) -> TokenLogprob:
        return TokenLogprob(self._vocabulary.piece(token), logprob, [self._scored(*other) for other in top])

    def _can_restart(self, more: int) -> bool:
        """With `more` tokens after those that it has."""
        task, longest = self.plan.task, self._outputs.limits.max_prompt
        fits = not longest or len(task.prompt) + len(self.tokens) + more <= longest
        return fits and self.spent + more < task.max_tokens

    async def _restart(self) -> None:
        request, task = self.plan.request, self.plan.task.continued(self.tokens)
        # A grammar starts afresh too, so it has to be the one for what is left of the reply.
        prompt = replace(self.plan.prompt, prefill=False, handover=read_handover(self._format, task.prompt))
        guide = self._guide.grammar_of_words if self.withheld else self._guide.grammar
        grammar = await guide(request, prompt, self._outputs.limits)
        text = grammar.text if grammar else None
        self._outputs.switch(replace(task, grammar=text, max_tokens=task.max_tokens - self._taken_back))
        self._must_restart = False

    # The thinking budget

    def _is_over_budget(self) -> bool:
        budget, parser = self.plan.aids.thinking_budget, self.reader.parser
        return self._may_close_reasoning and parser.is_reasoning and 0 <= budget <= parser.reasoning_tokens

    def _close_reasoning(self) -> Iterator[Event | CallProgress]:
        self._may_close_reasoning = False  # a string in a drafted call can hide the closing tag from the parser
        closing = self._format.end_of_reasoning(may_call=bool(self.plan.prompt.tools))
        if self._can_restart(len(closing)):
            for token in closing:
                yield from self._add(token)
            self._must_restart = True

    # The least probability of a call

    def _if_confident(self, events: Iterable[Event | CallProgress]) -> Iterator[Event | CallProgress]:
        for event in events:
            if isinstance(event, ToolCall | CallStart) and not self._has_called:
                if self.withheld:  # it has had its say in words
                    self.end = "stop"
                    return
                if self.plan.aids.min_call_probability and self._withhold(event.name):
                    return
                self._has_called = True
            yield event

    def _withhold(self, name: str) -> bool:
        """Take back the call that has just been read, if its opening was unlikely: all that stands before its name."""
        pieces, start = [self._vocabulary.piece(token) for token in self.tokens], self.reader.text_end
        while start < len(pieces) and pieces[start].isspace():
            start += 1
        name_at = b"".join(pieces[start:]).find(name.encode())
        opening = sum(end <= name_at for end in accumulate(map(len, pieces[start:]))) or 1
        probability = math.exp(sum(self._logprobs[start : start + opening]))
        header = self._format.start_of_answer(self.tokens[:start])
        if probability >= self.plan.aids.min_call_probability or not self._can_restart(len(header)):
            return False
        self.withheld, self._taken_back = WithheldCall(name, probability), len(self.tokens) - start
        self.tokens[start:], self._logprobs[start:] = header, [0] * len(header)
        self.reader = self._new_reader()
        for token in self.tokens:
            list(self.reader.feed(token))  # the client has these already
        self.reader.stops.flush()
        self._must_restart = True
        return True

    # The loop guard

    def _is_in_loop(self) -> bool:
        count = len(self.tokens)
        if count % _LOOP_CHECK_EVERY or count < max(_LOOP_TOKENS, self.plan.task.sampling.min_tokens):
            return False
        last = self.tokens[-_LOOP_TOKENS:]
        periods = (period for period in range(1, _LONGEST_PERIOD + 1) if last[period] == last[0])
        return any(last[period:] == last[:-period] for period in periods)


def _continues_character(piece: bytes) -> bool:
    """In UTF-8."""
    return b"\x80" <= piece[:1] <= b"\xbf"
