"""Checkpoints of a hybrid model's recurrent state, from which other conversations with the same prefix go on.

A sequence advances the state that it is handed in place, so a state serves once. The engine copies a state in one case
only: a decoding sequence is about to write to it while another sequence holds it too. A checkpoint takes two steps:

1. A *fork* reads the prompt up to the checkpoint, and a bias makes it write the prompt's next token.
2. A *holder* with the same prompt is handed that state, and is cancelled before it runs. So the fork reads its token
   into a copy. The job goes on from one of the two states, and the other stays in the cache.

A fork must read a token of its prompt, and may not end where a state is listed (see `guards.EvictStaleState`). So a job
that starts from a checkpoint leaves a new one, two tokens further on, and a checkpoint for a shared prefix begins some
way before that prefix ends.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace

from ovms_py.engine.genai.batching.prefix_index import HybridPrefixIndex
from ovms_py.engine.genai.batching.sequence import Sequence
from ovms_py.engine.protocol import Sampling

_SPACING = 64  # tokens; a checkpoint that saves fewer does not pay for its two steps
# Until a second prompt shows where a shared prefix ends, it is guessed at growing distances from the first one's end.
_GUESS_RATIO, _MOST_GUESSES = 3, 6
_SHARE_OF_STATES = 4  # one prompt's guesses take at most one in so many
_FORK_STATES = 2
_CERTAIN = 10_000.0  # as a bias


class Checkpoints:
    def __init__(self, index: HybridPrefixIndex) -> None:
        self._index = index
        self._fork: Sequence | None = None  # the latest
        self._holder: Sequence | None = None

    def with_forks(
        self, queue: Iterator[Sequence], running: list[Sequence], starting: list[Sequence]
    ) -> Iterator[Sequence]:
        """`queue`, with a fork in place of each sequence that is to leave a checkpoint first."""
        for sequence in queue:
            has_room = sum(one.width for one in (*running, *starting)) + _FORK_STATES <= self._index.most_states
            if not (has_room and (end := self._next_checkpoint(sequence))):
                yield sequence
                continue
            prompt = sequence.task.prompt
            task = sequence.prefill_of(list(prompt[:end])).task
            task = replace(task, max_tokens=2, sampling=Sampling(logit_bias={prompt[end]: _CERTAIN}))
            yield (fork := Sequence(sequence.job, None, task, _FORK_STATES))
            if fork in starting:
                self._fork = fork
                return

    def holder(self, running: list[Sequence]) -> Sequence | None:
        """For a fork that has just read its prompt. Nothing else may start with it, or the fork would sit out."""
        if not self._fork or self._fork not in running or self._fork.is_cancelled:
            return None
        self._holder = self._fork.prefill_of(list(self._fork.task.prompt))
        self._holder.is_cancelled = True
        return self._holder

    def record_exit(self, sequence: Sequence) -> bool:
        """Whether it was a holder."""
        if not (self._fork and sequence is self._holder):
            return False
        self._index.record_checkpoint(self._fork.hashes[: self._fork.computed])
        return True

    def _next_checkpoint(self, sequence: Sequence) -> int | None:
        index, hashes, task = self._index, sequence.hashes, sequence.task
        if not sequence.request or index.end_at(hashes):
            return None
        start, previous = index.cached_tokens(hashes), index.last_checkpoint(hashes)
        # The job must still have a token to read after the fork's, and each sequence encodes its images again.
        stop = min([len(hashes) - 1, *(image.start for image in task.images)])
        # For a prompt of one token past a block's edge, the engine takes the last block from the holder again.
        free = [end for end in index.free_ends(hashes, range(start + 1, stop)) if end % index.block != 1]
        if free and start and start == previous and sequence.cached is None:  # the job's first sequence takes it away
            return free[0]
        is_cold = not (start if sequence.cached is None else sequence.cached)
        # With a margin of m tokens, a job reads m / 2 of them, and one job in m / 2 reads the whole shared prefix.
        shared = index.tokens_in_blocks(hashes)
        wanted = [_back_from(free, shared, 2 * math.isqrt(shared))]
        # The first guess also serves a retry, and a next turn for which the chat template rewrites this reply.
        guesses = min(index.most_states // _SHARE_OF_STATES, _MOST_GUESSES if is_cold else 1)
        wanted += (_back_from(free, len(hashes) - _SPACING * _GUESS_RATIO**n, 1) for n in range(guesses))
        return min((end for end in wanted if end >= previous + _SPACING), default=None)


def _back_from(free: list[int], bound: int, count: int) -> int:
    """The earliest of the last `count` ends up to `bound`, or 0 if there are fewer."""
    below = bisect.bisect_right(free, bound)
    return free[below - count] if 0 < count <= below else 0
