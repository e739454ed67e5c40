"""Which waiting sequences the engine is given before each step.

`engine/scheduler.py` has already reserved KV cache for them. Here they wait only for room in a step, and the guards.
"""

from collections.abc import Iterator
from dataclasses import replace

from ovms_py.engine.genai import configs
from ovms_py.engine.genai.batching.checkpoints import Checkpoints
from ovms_py.engine.genai.batching.growth import Growth
from ovms_py.engine.genai.batching.logits import PromptScores
from ovms_py.engine.genai.batching.negative_ids import SALTED_TOKENS, NegativeIds
from ovms_py.engine.genai.batching.prefix_index import HybridPrefixIndex, NoPrefixIndex, PrefixIndex
from ovms_py.engine.genai.batching.sequence import Sequence
from ovms_py.engine.genai.load_plan import BatchingPlan
from ovms_py.engine.protocol import Generate, Sampling

_ECHOED_LOGITS = 2**25  # in one step, at four bytes each


class Admission:
    def __init__(self, plan: BatchingPlan, negative_ids: NegativeIds) -> None:
        self.waiting: dict[int, Sequence] = {}  # by job, oldest first
        self.index = _new_index(plan)
        self.guards = [guard(plan.setup, self.index, negative_ids) for guard in plan.guards]
        self._plan, self._negative_ids = plan, negative_ids
        self.growth: Growth | None = None  # once the engine has shown the size of a block
        # A fork's token is forced through the hook on the logits.
        self._checkpoints = (
            Checkpoints(self.index) if isinstance(self.index, HybridPrefixIndex) and plan.has_hook else None
        )

    def add(self, job: int, request: Generate) -> None:
        width = configs.step_width(request, self._plan.setup.speculation)
        self.waiting[job] = Sequence(job, request, self._prepared(request), width)
        if self.growth:
            self.growth.record_arrival(self.waiting[job])

    def new_scores(self, request: Generate) -> PromptScores:
        """The engine computes no logits for a cached token, so the prompt is given in a form that the cache lacks."""
        if not self._plan.setup.scheduler.enable_prefix_caching:  # then only the engine can split it
            return PromptScores(request, request.prompt, len(request.prompt))
        block = self.index.largest_block
        blocks = max(1, _ECHOED_LOGITS // self._negative_ids.vocabulary_size // block)
        return PromptScores(request, self._negative_ids.uncached(request.prompt), blocks * block)

    def add_scoring(self, job: int, scores: PromptScores, missing: int) -> None:
        """The next chunk. A position that a chunk passed over, as cached, gets a prefill that ends there."""
        start, echoes = scores.prefilled, missing >= scores.prefilled
        end = start + scores.chunk_tokens if echoes else missing + 1
        scores.prefilled = max(start, end)
        task = Generate(scores.ids[:end], 1, 0, Sampling())
        width = 1 if self._plan.setup.is_hybrid else SALTED_TOKENS  # the engine splits no hybrid's prefill
        self.waiting[job] = Sequence(
            job, None, task, width, prefilled=start if echoes else 0, prompt_scores=scores, echoes=echoes
        )

    def add_scored(self, job: int, scores: PromptScores) -> None:
        """The reply goes on from the blocks of those prefills, if it can take their negative ids."""
        request, length = scores.request, len(scores.request.prompt)
        goes_on = length >= SALTED_TOKENS and not (request.sampling.penalises_repetition or self._plan.setup.is_hybrid)
        task = replace(request, prompt=scores.ids) if goes_on else self._prepared(request)
        width = configs.step_width(request, self._plan.setup.speculation)
        self.waiting[job] = Sequence(job, request, task, width, cached=0, prompt_logprobs=scores.in_order)

    def add_again(self, sequence: Sequence, rest: Generate) -> None:
        sequence.restart(self._prepared(rest))
        self.waiting[sequence.job] = sequence

    def admit(self, running: list[Sequence]) -> Iterator[Sequence]:
        """The sequences to give the engine before the next step, oldest job first."""
        starting: list[Sequence] = []
        if self._checkpoints and (holder := self._checkpoints.holder(running)):
            self.index.record_running(len(running) + 1)
            yield holder
        elif self.waiting:
            yield from self._start_waiting(running, starting)
        in_engine, waiting = [*running, *starting], list(self.waiting.values())
        if self.growth and (grower := self.growth.grower(self.index.capacity, in_engine, waiting)):
            yield grower

    def may_cancel(self, sequence: Sequence) -> bool:
        return all(guard.may_cancel(sequence) for guard in self.guards)

    def record_start(self, sequence: Sequence) -> None:
        sequence.inherited_ends = self.index.ends_along(sequence.hashes)
        reused = min(self.index.reuse(sequence.hashes), len(sequence.hashes) - 1)
        if sequence.cached is None:
            sequence.cached = reused

    def record_prefill(self, sequence: Sequence) -> None:
        if not (sequence.is_indexed or sequence.is_prefilling):
            self.index.record_blocks(sequence.hashes[: sequence.computed])
            sequence.is_indexed = True

    def record_exit(self, sequence: Sequence) -> None:
        if self._checkpoints and self._checkpoints.record_exit(sequence):
            return
        if self.growth:
            self.growth.record_exit(sequence)
            if (waiting := self.waiting.get(sequence.job)) and waiting.cached:  # its chunk has shown the true count
                waiting.cached = min(waiting.cached, sequence.cached or 0)
        computed = sequence.hashes[: sequence.computed]
        ends_in_block = bool(sequence.request or sequence.reserves)
        self.index.record_exit(computed, is_reply=ends_in_block, is_beam_search=sequence.is_beam_search)

    def _start_waiting(self, running: list[Sequence], starting: list[Sequence]) -> Iterator[Sequence]:
        queue = self._with_room(running, starting)
        if self._checkpoints:
            queue = self._checkpoints.with_forks(queue, running, starting)
        for guard in self.guards:
            queue = guard.admit(queue, running, starting)
        for sequence in queue:
            self.record_start(sequence)
            if (waiting := self.waiting[sequence.job]) is sequence:
                del self.waiting[sequence.job]
            elif waiting.cached is None and len(sequence.hashes) < len(waiting.hashes):
                waiting.cached = sequence.cached  # its own chunks do not count
            starting.append(sequence)
            self.index.record_running(len(running) + len(starting))
            yield sequence

    def _with_room(self, running: list[Sequence], starting: list[Sequence]) -> Iterator[Sequence]:
        for sequence in list(self.waiting.values()):
            taken = sum(other.width for other in (*running, *starting))
            if taken and taken + sequence.width > self._plan.max_decode_tokens:
                return
            if sequence.echoes and starting:  # only the first prefill is sure of its width; see NegativeIds.uncached
                return
            yield sequence

    def _prepared(self, task: Generate) -> Generate:
        if (salt := task.sampling.cache_salt) and self._plan.setup.scheduler.enable_prefix_caching:
            task = replace(task, prompt=self._negative_ids.salted(task.prompt, salt))
        for guard in self.guards:
            task = guard.prepare(task)
        return task


def _new_index(plan: BatchingPlan) -> PrefixIndex:
    block = plan.kv_cache.block_tokens
    if not plan.setup.scheduler.enable_prefix_caching:
        return NoPrefixIndex(block)
    return HybridPrefixIndex(block, plan.kv_cache.states) if plan.kv_cache.states else PrefixIndex(block)
