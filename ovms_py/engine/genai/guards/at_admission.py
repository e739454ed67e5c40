"""Guards that decide what the engine is given before each step. The package's docstring has the theory."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from openvino_genai import GenerationConfig

from ovms_py.engine.genai.batching.negative_ids import NegativeIds
from ovms_py.engine.genai.batching.prefix_index import PrefixIndex, prefix_hashes
from ovms_py.engine.genai.batching.sequence import Sequence
from ovms_py.engine.genai.configs import ASSISTANT_TOKENS
from ovms_py.engine.genai.guards.at_load import BatchingSetup
from ovms_py.engine.protocol import Generate

_CHUNK_WITH_IMAGES = 2048  # tokens; for each chunk, the engine encodes all the images up to its end again
_STALL_SECONDS = 0.8  # that a step with a prefill may keep other replies waiting


@dataclass
class Guard:
    """Admission calls these hooks on each guard in turn. One that a guard does not override changes nothing."""

    setup: BatchingSetup
    index: PrefixIndex
    negative_ids: NegativeIds

    @staticmethod
    def applies(setup: BatchingSetup) -> bool:
        return setup.scheduler.enable_prefix_caching

    def prepare(self, task: Generate) -> Generate:
        """What the engine is asked in place of `task`. If that is fewer tokens, the job comes back for the rest."""
        return task

    def admit(self, queue: Iterator[Sequence], running: list[Sequence], starting: list[Sequence]) -> Iterator[Sequence]:
        """Those of `queue` that may start in this step. Each one that does joins `starting` before the next is drawn.

        In place of a waiting sequence, a guard may yield a prefill that must run before it, and then stop.
        """
        return queue

    def configure(self, config: GenerationConfig) -> None:
        """Change how the engine samples for one sequence."""

    def may_cancel(self, sequence: Sequence) -> bool:
        return True

    def after_step(self, seconds: float) -> None:
        """Learn from how long the step took."""


class OneWriterPerBlock(Guard):
    """A sequence waits while another may hold a partial block that it would be handed: about two steps for a fork."""

    def admit(self, queue: Iterator[Sequence], running: list[Sequence], starting: list[Sequence]) -> Iterator[Sequence]:
        in_use = set[int]().union(*map(_hashes_of_last_block, running))
        held_back: set[int] = set()  # so that later sequences cannot keep an earlier one waiting for ever
        # Equal prompts write equal values, unless each advances a recurrent state or adds its own draft tokens.
        twins_may_share = not (self.setup.is_hybrid or self.setup.speculation)
        for sequence in queue:
            hashes, ends = sequence.hashes, self.index.ends_along(sequence.hashes)
            # Or unless the engine splits one, as it may if less is cached than we think: that clears the block's rest.
            most = sum(one.width for one in running) + sum(len(one.hashes) for one in (*starting, sequence))
            may_share = twins_may_share and most <= self.setup.scheduler.max_num_batched_tokens
            rivals = (other for other in starting if not (may_share and other.hashes == hashes))
            is_free = in_use.isdisjoint(hashes) and all(ends.isdisjoint(other.inherited_ends) for other in rivals)
            if is_free and held_back.isdisjoint({hashes[-1], *ends}):
                yield sequence
            else:
                held_back.update(hashes)


def _hashes_of_last_block(sequence: Sequence) -> set[int]:
    """Prefix hashes under which its last block may be listed. One that it was handed is renamed at its second token."""
    return {sequence.hashes[sequence.computed - 1], *(sequence.inherited_ends if sequence.written < 2 else ())}


class PrefillInOneStep(Guard):
    """The engine gets only as much of a prompt as one step computes, and nothing starts or is cancelled meanwhile.

    A longer prompt is prefilled in chunks, and the cache carries it from one to the next. Its second job is to keep the
    chunks short enough not to stall other replies. A hybrid's replies sit a prefill out, and so get the step after it.
    """

    _tokens_without_stall = math.inf  # what a step prefills in _STALL_SECONDS, going by the last one
    _admitted_tokens = 0
    _has_stalled_replies = False

    def admit(self, queue: Iterator[Sequence], running: list[Sequence], starting: list[Sequence]) -> Iterator[Sequence]:
        if any(sequence.is_prefilling or self._has_stalled_replies for sequence in running):
            return
        budget = self.setup.scheduler.max_num_batched_tokens - sum(sequence.width for sequence in running)
        budget = int(min(budget, self._tokens_without_stall)) if running else budget
        for sequence in queue:
            length, cached = len(sequence.hashes), self.index.cached_tokens(sequence.hashes)
            if not self.setup.is_hybrid:  # another sequence may take the state that a chunk has left
                cached = max(cached, sequence.prefilled)
            uncached = max(1, length - cached)
            if starting and (sequence.is_beam_search or (uncached > budget and budget < self.index.largest_block)):
                return
            if uncached > budget and (end := self._chunk_end(sequence, cached, budget)):
                self._admitted_tokens += end - cached
                sequence.prefilled = end
                yield sequence.prefill_of(list(sequence.task.prompt[:end]))
                return
            sequence.prefill_steps = 1 if self.setup.is_hybrid else math.ceil(length / max(1, budget))
            yield sequence
            if sequence.is_beam_search:  # only alone in its step can the end of its prefill be told
                return
            budget -= uncached
            self._admitted_tokens += uncached

    def may_cancel(self, sequence: Sequence) -> bool:
        return not sequence.is_prefilling

    def after_step(self, seconds: float) -> None:
        has_prefilled = self._admitted_tokens >= self.index.largest_block
        self._has_stalled_replies = has_prefilled and self.setup.is_hybrid
        if has_prefilled:
            self._tokens_without_stall = max(self.index.largest_block, self._admitted_tokens * _STALL_SECONDS / seconds)
        self._admitted_tokens = 0

    def _chunk_end(self, sequence: Sequence, cached: int, budget: int) -> int | None:
        """None if the rest is to be taken whole."""
        task, hashes = sequence.task, sequence.hashes
        if self.setup.is_hybrid and self.index.end_at(hashes):  # EvictStaleState's rounds must follow one another
            return None
        lengths = range(_chunk_edge(task, cached, budget, self.index.largest_block), len(hashes))
        ends = self.index.free_ends(hashes, lengths)
        return next((end for end in ends if not any(image.start < end < image.end for image in task.images)), None)


def _chunk_edge(task: Generate, start: int, budget: int, block: int) -> int:
    """On the edge of a block, and never inside an image."""
    start -= start % block
    end = start + max(1, budget // block) * block
    if task.images and end > (first := task.images[0].start):
        if first - start >= block:
            return first // block * block
        end = max(end, start + _CHUNK_WITH_IMAGES)
    for image in task.images:
        if image.start < end < image.end:
            end = math.ceil(image.end / block) * block
    return end


class HideDraftTokens(Guard):
    """A prompt ends in a negative id, so that no longer prompt is handed the blocks of its reply.

    The next turn therefore prefills the last reply again. A repetition penalty cannot take a negative id. Such a reply
    is asked for one token at a time instead, which leaves no block with a rejected token overwritten.
    """

    @staticmethod
    def applies(setup: BatchingSetup) -> bool:
        return setup.scheduler.enable_prefix_caching and setup.speculation is not None

    def prepare(self, task: Generate) -> Generate:
        if task.sampling.penalises_repetition:
            return replace(task, max_tokens=1)
        return replace(task, prompt=self.negative_ids.ending_negative(task.prompt))

    def admit(self, queue: Iterator[Sequence], running: list[Sequence], starting: list[Sequence]) -> Iterator[Sequence]:
        for sequence in queue:
            if not sequence.request:  # a prefill's own tokens must stay as they are, so it gets one more
                sequence.restart(self.prepare(replace(sequence.task, prompt=[*sequence.task.prompt, 0])))
            yield sequence


class ExactDraftSampling(Guard):
    """A draft token is kept only if the model samples the same one, which is the engine's rule for prompt lookup."""

    @staticmethod
    def applies(setup: BatchingSetup) -> bool:
        return setup.speculation == "draft"

    def configure(self, config: GenerationConfig) -> None:
        if config.do_sample:
            config.assistant_confidence_threshold = 0
            config.num_assistant_tokens = config.num_assistant_tokens or ASSISTANT_TOKENS
            config.max_ngram_size = 1


@dataclass
class EvictStaleState(Guard):
    """Before a prompt that ends just where a listed state does, a longer dummy prompt takes that state away."""

    _ROUNDS = 2  # the first makes sure that the engine finds the state for the second

    def __post_init__(self) -> None:
        self._used_up: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()  # serial numbers of ends

    @staticmethod
    def applies(setup: BatchingSetup) -> bool:
        return setup.is_hybrid

    def admit(self, queue: Iterator[Sequence], running: list[Sequence], starting: list[Sequence]) -> Iterator[Sequence]:
        for sequence in queue:
            end, done = self.index.end_at(sequence.hashes), self._used_up.setdefault(sequence, [])
            if end and done.count(end) < self._ROUNDS:
                done.append(end)
                dummy = sequence.prefill_of([*sequence.task.prompt, *self._unused_tail(sequence.hashes)])
                dummy.prompt_scores, dummy.echoes = None, False
                yield dummy
                return
            yield sequence

    def _unused_tail(self, hashes: list[int]) -> list[int]:
        """The dummy must not end where another did, or the same fault would hit it."""
        block = self.index.largest_block
        padding = [0] * (-len(hashes) % block)
        tails = ([*padding, *[0] * count, token] for count in itertools.count() for token in range(1, block))
        return next(tail for tail in tails if not self.index.ends_along(prefix_hashes(tail, hashes[-1])[-1:]))


# In the order in which a waiting sequence passes them.
ADMISSION_GUARDS: tuple[type[Guard], ...] = (
    OneWriterPerBlock,
    PrefillInOneStep,
    EvictStaleState,
    HideDraftTokens,
    ExactDraftSampling,
)
