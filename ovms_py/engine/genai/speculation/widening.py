"""Verifying draft tokens inside the engine's own steps, on a CPU.

A widened step computes the draft too, and its logits are kept. The engine then samples one token a step, as always.
For as long as it picks the draft's tokens, its steps are replayed from those logits and compute nothing. So whatever
the sampler does (a grammar, penalties, a seed) is what it would have done without a draft.

The draft's keys and values go in the free part of the sequence's last block. Those of rejected tokens lie past the end
of the sequence, where nothing reads them and the next step overwrites them.
"""

from collections import deque
from collections.abc import Callable

from ovms_py.engine.genai.batching.logits import Floats
from ovms_py.engine.genai.batching.sequence import Sequence
from ovms_py.engine.genai.rewrites.draft_hook import StepChange, changed_by
from ovms_py.engine.genai.rewrites.logits_hook import Batch, observed_by
from ovms_py.engine.genai.speculation.proposer import Proposer, attention_cost

_TOKEN_COST = 0.16  # what one more token adds to a step
_LEAST_CHANCE = 0.3  # of a draft token; above its cost, as a later draft could have it too
_RESHAPE_BYTES = 150_000_000  # a change of the step's width takes as long as a step through so many weights


class Widener:
    """Steps one sequence that has the engine to itself."""

    def __init__(
        self, sequence: Sequence, block_tokens: int, weights_bytes: int, step_engine: Callable[[], None]
    ) -> None:
        assert sequence.request
        self.sequence, self._block_tokens, self._step_engine = sequence, block_tokens, step_engine
        self._proposer = Proposer(sequence.request)
        self._reshape_cost = min(1.0, _RESHAPE_BYTES / max(1, weights_bytes))
        self._verified: deque[tuple[int, Floats]] = deque()  # each draft token, with the logits that follow it

    @staticmethod
    def suits(sequence: Sequence) -> bool:
        return bool(sequence.request and sequence.is_running and not sequence.is_beam_search)

    def step(self) -> None:
        sequence = self.sequence
        sequence.collect()
        position = len(sequence.task.prompt) + sequence.written - 1
        if self._verified and self._verified[0][0] == sequence.reply[-1]:
            step_with(change := StepChange(position, replayed=self._verified.popleft()[1]), self._step_engine)
            if not change.is_applied:  # the engine has preempted the sequence
                self.interrupt()
        elif draft := self._draft(position):
            self._verified = deque(zip(draft, step_with(StepChange(position, draft), self._step_engine), strict=False))
        else:
            self._verified.clear()
            self._step_engine()

    def interrupt(self) -> None:
        """Call it for a step that is made without it, which may round the draft's block anew."""
        self._verified.clear()

    def _draft(self, position: int) -> list[int]:
        room = self._block_tokens - 1 - position % self._block_tokens
        proposed = self._proposer.propose(self.sequence.reply, room, _LEAST_CHANCE)
        cost = self._reshape_cost + attention_cost(position) if self.sequence.written else 0  # a prefill pays both
        return [token for token, _ in proposed] if sum(chance - _TOKEN_COST for _, chance in proposed) > cost else []


def step_with(change: StepChange, step_engine: Callable[[], None]) -> list[Floats]:
    """Gives the logits after each draft token, or none if the step was another than `change` is for."""
    seen: list[list[Floats]] = []

    def keep(batch: Batch) -> None:
        seen.append(list(batch.draft_logits.copy()))

    with changed_by(change), observed_by(keep):
        step_engine()
    return seen[-1] if seen else []
