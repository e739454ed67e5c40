"""How large a KV cache that grows should be now.

The engine fills every empty block before it overwrites a cached one, so a cache of a fixed size ends up wholly in
memory, reused or not. Given no size, the engine grows only for the running sequences, and so forgets a conversation as
soon as another runs. So it is given no size, and is made to grow until it also holds the latest few conversations. They
become more whenever an older one comes back. The cache never shrinks.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ovms_py.engine.genai import configs
from ovms_py.engine.genai.batching.sequence import Sequence
from ovms_py.engine.genai.kv_cache import KvCache

_FEWEST_KEPT, _REMEMBERED = 3, 1024  # conversations
_WORTHWHILE = 0.25  # of what a prompt has to read, if an older conversation would have saved it
_LOOSE_BLOCKS = 2  # of a conversation, beside its full ones: a partial block, and one to write on in
_LEAST_GROWTH = 1.125  # since the engine copies the whole cache to grow it, a layer at a time
_GROWING_JOB = -1
# It passes no guard, so its prompt is one that others do not begin with: the vocabulary's last token, by a negative id.
_GROWING_TASK = replace(configs.WARMUP, prompt=[-1])


@dataclass(frozen=True)
class _Conversation:
    blocks: list[int]  # the prefix hash of each full one
    only_warms: bool  # a request for one token, which is kept without pushing another out

    def has(self, blocks: list[int], count: int) -> bool:
        """Whether it begins with the first `count` of `blocks`."""
        return count <= len(self.blocks) and self.blocks[count - 1 : count] == blocks[count - 1 : count]


class Growth:
    def __init__(self, cache: KvCache, *, caches_prefixes: bool) -> None:
        self._cache = cache
        self._past: deque[_Conversation] = deque(maxlen=_REMEMBERED if caches_prefixes else 0)  # latest first
        self._kept = _FEWEST_KEPT
        self._held_blocks: int | None = None  # by the kept conversations and all jobs' prompts; None if stale
        self._asked_for = 0

    def record_arrival(self, sequence: Sequence) -> None:
        self._held_blocks = None
        blocks, kept = self._full_blocks(sequence.hashes), list(self._kept_conversations())
        held = {block for conversation in kept for block in conversation.blocks}
        cached = sum(block in held for block in blocks)
        worthwhile = cached + math.ceil(_WORTHWHILE * (len(blocks) - cached))
        older = itertools.islice(enumerate(self._past, 1), len(kept), None)
        if cached < worthwhile and (age := next((age for age, one in older if one.has(blocks, worthwhile)), None)):
            # With a margin, as conversations return in any order. At most double, as this may be one late retry.
            self._kept = min(2 * self._kept, age + age // 2)

    def record_exit(self, sequence: Sequence) -> None:
        if not sequence.request:
            return
        self._held_blocks = None
        blocks = self._full_blocks(sequence.hashes[: sequence.computed])
        others = (one for one in self._past if one.blocks and not one.has(blocks, len(one.blocks)))
        self._past = deque(others, self._past.maxlen)
        self._past.appendleft(_Conversation(blocks, only_warms=sequence.request.max_tokens == 1))

    def grower(self, blocks: int, running: list[Sequence], waiting: list[Sequence]) -> Sequence | None:
        """A sequence that makes the engine grow its cache from `blocks`, if that is too few.

        It comes last in its step, and so takes no room from the others. It need not run: the engine grows beforehand.
        """
        blocks, jobs = max(blocks, self._asked_for), [one for one in (*running, *waiting) if one.request]
        if blocks >= self._cache.blocks or not jobs:
            return None
        if self._held_blocks is None:
            held = [one.blocks for one in self._kept_conversations()]
            held += (self._full_blocks(one.hashes[: len(one.task.prompt)]) for one in jobs)
            self._held_blocks = len(set[int]().union(*held)) + _LOOSE_BLOCKS * len(held)
        needed = self._held_blocks + sum(one.written // self._cache.block_tokens for one in jobs)
        # The engine would grow to this anyway as the waiting jobs start, and copy the cache a second time.
        reserved = sum(map(self._reserved_by_engine, jobs)) if waiting else 0
        if max(needed, reserved) <= blocks:
            return None
        self._asked_for = min(self._cache.blocks, max(needed, reserved, math.ceil(blocks * _LEAST_GROWTH)))
        further = self._asked_for - sum(map(self._reserved_by_engine, running))
        return Sequence(_GROWING_JOB, None, _GROWING_TASK, echoes=True, reserves=max(1, further))

    def _kept_conversations(self) -> Iterator[_Conversation]:
        left = self._kept
        for conversation in self._past:
            if not left:
                return
            left -= not conversation.only_warms
            yield conversation

    def _full_blocks(self, hashes: list[int]) -> list[int]:
        return hashes[self._cache.block_tokens - 1 :: self._cache.block_tokens]

    def _reserved_by_engine(self, sequence: Sequence) -> int:
        """Whenever a sequence starts, the engine grows to the sum of these blocks."""
        return math.ceil(sequence.task.grows_cache_by / self._cache.block_tokens) * sequence.task.sampling.best_of
