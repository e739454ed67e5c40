"""Verifying draft tokens with an engine that shows no logits, as on a GPU.

The sequence starts again, with its reply so far and the draft as its prompt. The prefix cache holds all but the draft,
and the engine echoes the probability of each draft token. One is accepted only if the sampler had to pick it.
"""

import math
from collections.abc import Callable

import numpy

from ovms_py.engine.genai.batching.negative_ids import SALTED_TOKENS
from ovms_py.engine.genai.batching.sequence import Sequence
from ovms_py.engine.genai.speculation.proposer import LONGEST_DRAFT, Proposer, attention_cost
from ovms_py.engine.protocol import Generate

_MOST_RECOMPUTED = 8  # tokens; recomputing more costs as much as a decoding step
_LEAST_CHANCE = 0.65  # of a draft token; one that is rejected wastes a whole step
_MARGIN = 1e-4  # for the rounding of the softmax, which the engine sums in 32 bits even if the logits have 16


class Restarter:
    """Steps one sequence that has the engine to itself. `resubmit` gives it a task, and says whether to echo."""

    def __init__(
        self,
        sequence: Sequence,
        block_tokens: int,
        step_engine: Callable[[], None],
        resubmit: Callable[[Sequence, Generate, bool], None],
    ) -> None:
        assert sequence.request
        self.sequence, self._step_engine, self._resubmit = sequence, step_engine, resubmit
        self._block_tokens = block_tokens
        self._proposer = Proposer(sequence.request)
        self._recomputed = 0  # at each restart, as the engine lists a partial block anew only in a plain step

    @staticmethod
    def suits(sequence: Sequence) -> bool:
        """Grammars, beams and penalties go by more than a token's probability. A seed must draw alike, drafts or none.

        A draft token would get no bias and no alternatives, and a prompt that was scored may have negative ids.
        """
        task, sampling = sequence.task, sequence.task.sampling
        is_predictable = not sampling.temperature or (sampling.temperature <= 1 and sampling.seed is None)
        has_state = task.grammar or sampling.best_of > 1 or sampling.has_penalty
        uses_hook = sampling.reply_needs_logits or sampling.prompt_logprobs
        return sequence.is_decoding and is_predictable and not (has_state or uses_hook)

    def step(self) -> None:
        sequence, task = self.sequence, self.sequence.task
        sequence.collect()
        draft = [token for token, _ in self._proposer.propose(sequence.reply, LONGEST_DRAFT, _LEAST_CHANCE)]
        # To echo a negative id, the engine would read from before the start of its logits.
        may_echo_salt = task.sampling.cache_salt and sequence.computed <= SALTED_TOKENS
        is_worth_it = len(draft) > attention_cost(sequence.computed) and self._recomputed <= _MOST_RECOMPUTED
        if is_worth_it and not may_echo_salt:
            self._verify(draft)
        else:
            self._step_engine()
            self._recomputed = 0

    def interrupt(self) -> None:
        """Call it for a step that is made without it."""
        self._recomputed = 0

    def _verify(self, draft: list[int]) -> None:
        sequence = self.sequence
        rest = sequence.task.continued(sequence.reply[-sequence.written :])
        ids, logprobs = self._first_token(rest.continued(draft), echo=True)
        # Where an earlier reply left the draft in the cache, the engine has not computed it, and echoes nothing of it.
        is_echoed = len(logprobs) > len(draft)
        echoed = logprobs[-len(draft) - 1 : -1] if is_echoed else []
        accepted = count_accepted(rest, echoed)
        if accepted < len(draft):
            ids, logprobs = self._first_token(rest.continued(draft[:accepted]), echo=False)
        sequence.add_to_reply(draft[:accepted], echoed[:accepted])
        sequence.add_written(ids[-1:], logprobs[-1:])
        recomputed = self._recomputed + 1 + accepted
        is_new_block = recomputed > len(sequence.task.prompt) % self._block_tokens  # which is listed at once
        self._recomputed = 0 if is_new_block else recomputed

    def _first_token(self, task: Generate, *, echo: bool) -> tuple[list[int], list[float]]:
        """It comes last, after any tokens of the prompt that are echoed."""
        sequence = self.sequence
        self._resubmit(sequence, task, echo)
        while sequence.is_running and not sequence.handle.can_read():
            self._step_engine()
        outputs = list(sequence.handle.read().values()) if sequence.handle.can_read() else []
        return (outputs[0].generated_ids, outputs[0].generated_log_probs) if outputs else ([], [])


def count_accepted(task: Generate, logprobs: list[float]) -> int:
    """How many draft tokens are accepted, of those that begin the reply to `task`.

    Token `n` is accepted if a request that began there, with `n` added to the seed, would have to write it. The first
    that is rejected is drawn by just such a request, so the reply has the model's own distribution.
    """
    temperature = task.sampling.temperature or 0
    verdicts = (_is_certain(logprob, temperature, task.seed + at) for at, logprob in enumerate(logprobs))
    return next((at for at, is_certain in enumerate(verdicts) if not is_certain), len(logprobs))


def _is_certain(logprob: float, temperature: float, seed: int) -> bool:
    probability = math.exp(logprob)
    if not probability > 0.5 + _MARGIN:
        return False
    if not temperature:
        return True
    # The most that all other tokens can have. Top-k, top-p and min-p only take from them.
    others = 1 - 1 / (1 + (max(0, 1 - probability) / probability) ** (1 / temperature))
    # The sampler inverts the CDF, where a token with more than half the mass covers the middle in any order.
    return bool(others < _first_draw(seed) < 1 - others)


def _first_draw(seed: int) -> float:
    """Of the engine's generator, the Mersenne Twister, between 0 and 1."""
    return int(numpy.random.RandomState(seed % 2**32).randint(2**32, dtype=numpy.uint32)) / 2**32
