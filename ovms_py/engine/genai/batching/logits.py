"""What a job does with its rows of the logits: bias them, list the likeliest tokens, or score its prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy
from numpy.typing import NDArray

from ovms_py.engine.protocol import Generate, Sampling, TopLogprobs

Floats = NDArray[numpy.float32]

_TOLERANCE = 0.01  # between the engine's softmax and ours, of the same logits


class ReplyLogits:
    """For one reply. Its logprobs are the model's own, where the engine's would include the bias."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._biased = numpy.fromiter(sampling.logit_bias, numpy.int64)
        self._biases = numpy.fromiter(sampling.logit_bias.values(), numpy.float32)
        self._has_row = False  # for the token that the engine writes next
        self._own = self._as_sampled = numpy.empty(0, numpy.float32)  # that row's logprobs, without and with the bias

    def process(self, row: Floats) -> None:
        """Changes `row`, which is the engine's."""
        if self._sampling.logprobs:
            self._own = self._as_sampled = log_softmax(row)
        row[self._biased] += self._biases
        if self._sampling.logprobs and self._sampling.logit_bias:
            self._as_sampled = log_softmax(row)
        self._has_row = True

    def score(self, token: int, engines_logprob: float) -> tuple[float, TopLogprobs] | None:
        """None if the engine did not draw `token` from the last row that was processed."""
        has_row, self._has_row = self._has_row, False
        if not (has_row and self._sampling.logprobs):
            return (engines_logprob, ()) if has_row else None
        if not math.isclose(self._as_sampled[token], engines_logprob, abs_tol=_TOLERANCE):
            return None
        return _scored(self._own, token, self._sampling.top_logprobs)


@dataclass(eq=False)
class PromptScores:
    """The logprobs of a request's prompt, which prefills gather before its reply starts."""

    request: Generate
    ids: Sequence[int]  # the prompt as those prefills give it to the engine
    chunk_tokens: int  # the most that one of them adds
    prefilled: int = 0
    _scores: dict[int, tuple[float, TopLogprobs]] = field(default_factory=dict)  # by the position of their row

    def record(self, rows: Floats, end: int) -> None:
        """`rows` are those of the positions just before `end`. Each predicts the token after its own."""
        first, count = end - len(rows), self.request.sampling.top_logprobs
        for position, token in enumerate(self.request.prompt[first + 1 : end + 1], first):
            self._scores[position] = _scored(log_softmax(rows[position - first]), token, count)

    @property
    def first_missing(self) -> int | None:
        return next((at for at in range(len(self.request.prompt) - 1) if at not in self._scores), None)

    @property
    def in_order(self) -> list[tuple[float, TopLogprobs]]:
        return [self._scores[at] for at in range(len(self.request.prompt) - 1)]


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(-1, keepdims=True)
    logprobs: Floats = shifted - numpy.log(numpy.exp(shifted).sum(-1, keepdims=True))
    return logprobs


def _scored(logprobs: Floats, token: int, count: int) -> tuple[float, TopLogprobs]:
    best = numpy.argpartition(logprobs, -count)[-count:].tolist() if count else []
    # Of tokens that tie the lowest comes first, which is the one that a greedy reply takes.
    top = sorted(((each, float(logprobs[each])) for each in best), key=lambda pair: (-pair[1], pair[0]))
    return float(logprobs[token]), top
