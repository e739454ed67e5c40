"""Our record of what the engine's prefix cache may hold, which the engine does not tell."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ovms_py.engine.genai.kv_cache import CPU_BLOCK
from ovms_py.engine.protocol import Generate


def prefix_hashes(tokens: Iterable[int], after: int = 0) -> list[int]:
    """A hash for each prefix of `tokens`. Two sequences have the same one wherever they are equal up to there."""
    return list(itertools.accumulate(tokens, lambda before, token: hash((before, token)), initial=after))[1:]


def prompt_hashes(task: Generate) -> list[int]:
    """All images have the same placeholder tokens. To the engine's cache they differ from the second one on."""
    tokens = list(task.prompt)
    for image in task.images:
        tokens[image.start + 1] = hash(image.digest)
    return prefix_hashes(tokens)


class PrefixIndex:
    """Full blocks are an estimate, which sizes prefill chunks and gives `cached_tokens`.

    An *end* is the prefix hash at which a sequence left the engine, and so may have left a partial block. The guards
    rely on these, so they include every one that the engine can still hand out.
    """

    def __init__(self, block: int) -> None:
        self.block = block  # in tokens
        # The guards must hold for the CPU's blocks too: a draft model may run there, and AUTO may fall back on it.
        self.largest_block = max(block, CPU_BLOCK)
        self.capacity = 1  # in blocks, once the engine has shown how many it has
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._ends: OrderedDict[int, int] = OrderedDict()  # each with the serial number of its latest recording
        self._beam_prompts: OrderedDict[int, int] = OrderedDict()  # likewise
        self._serials = itertools.count(1)

    def tokens_in_blocks(self, hashes: Sequence[int]) -> int:
        edges = hashes[self.block - 1 :: self.block]
        return self.block * sum(1 for _ in itertools.takewhile(self._blocks.__contains__, edges))

    def cached_tokens(self, hashes: Sequence[int]) -> int:
        """How many tokens a sequence that started now would not compute."""
        return self.tokens_in_blocks(hashes)

    def reuse(self, hashes: Sequence[int]) -> int:
        """The same, for one that does start. It goes on filling the partial block that follows."""
        cached = self.cached_tokens(hashes)
        for each in hashes[cached : cached + self.block - 1]:
            self._blocks.pop(each, None)
        return cached

    def ends_along(self, hashes: Sequence[int]) -> set[int]:
        return self._ends.keys() & hashes

    def end_at(self, hashes: Sequence[int]) -> int:
        """The serial number of the latest sequence that may have ended just where `hashes` does, or 0."""
        beam_searches = (self._beam_prompts[each] for each in self._beam_prompts.keys() & hashes)
        return max((self._ends.get(hashes[-1], 0), *beam_searches))

    def free_ends(self, hashes: Sequence[int], lengths: Iterable[int]) -> Iterator[int]:
        """Those of `lengths` at which a prefill may end. Only a listed recurrent state rules one out."""
        return iter(lengths)

    def record_running(self, sequences: int) -> None:
        """Each has a recurrent state, if the model has any."""

    def record_blocks(self, computed: Sequence[int]) -> None:
        for each in computed[self.block - 1 :: self.block]:
            _refresh(self._blocks, each, None, self.capacity)

    def record_exit(self, computed: Sequence[int], *, is_reply: bool, is_beam_search: bool) -> None:
        """A prefill chunk ends on a block's edge. A beam search leaves ends that we never see, after its prompt."""
        self.record_blocks(computed)
        _refresh(self._blocks, computed[-1], None, self.capacity)
        if not is_reply:
            return
        # A partial block that was handed on and not filled may still be listed under its earlier end.
        for end in self.ends_along(computed[-self.largest_block :]):
            self._ends.move_to_end(end)
        serial = next(self._serials)
        # Once it has been followed by an end for each token of the cache, the engine has overwritten this one.
        for record in (self._ends, self._beam_prompts) if is_beam_search else (self._ends,):
            _refresh(record, computed[-1], serial, self.largest_block * self.capacity)


class HybridPrefixIndex(PrefixIndex):
    """A hybrid model resumes only from the recurrent state at an end, and each state serves one sequence."""

    def __init__(self, block: int, states: int) -> None:
        super().__init__(block)
        self.most_states = states
        self._states: OrderedDict[int, bool] = OrderedDict()  # whether each is a checkpoint
        self._new_states = 0  # so far, less those whose memory a state with the same hash has freed
        self._prefill_ends: OrderedDict[int, int] = OrderedDict()  # each with that count at its time

    def cached_tokens(self, hashes: Sequence[int]) -> int:
        return next(self._states_along(hashes), 0)

    def last_checkpoint(self, hashes: Sequence[int]) -> int:
        return next((length for length in self._states_along(hashes) if self._states[hashes[length - 1]]), 0)

    def reuse(self, hashes: Sequence[int]) -> int:
        if length := self.cached_tokens(hashes):
            del self._states[hashes[length - 1]]
        if length % self.block:
            self._blocks.pop(hashes[length - 1], None)
        self._new_states += not length
        return length

    def free_ends(self, hashes: Sequence[int], lengths: Iterable[int]) -> Iterator[int]:
        return (length for length in lengths if hashes[length - 1] not in self._ends)

    def record_running(self, sequences: int) -> None:
        while self._states and len(self._states) + sequences > self.most_states:
            self._states.popitem(last=False)

    def record_exit(self, computed: Sequence[int], *, is_reply: bool, is_beam_search: bool) -> None:
        end = computed[-1]
        self._new_states -= is_beam_search or end in self._ends
        if is_reply:
            self._prefill_ends.pop(end, None)
        elif end in self._prefill_ends or end not in self._ends:
            _refresh(self._prefill_ends, end, self._new_states, self.largest_block * self.capacity)
        super().record_exit(computed, is_reply=True, is_beam_search=is_beam_search)  # a prefill leaves a state too
        _refresh(self._states, end, False, self.most_states)
        self._forget_prefill_ends()

    def record_checkpoint(self, computed: Sequence[int]) -> None:
        """Of a fork that has left the engine: its own state is a copy of the one a token before."""
        self.record_exit(computed[:-1], is_reply=False, is_beam_search=False)
        self._states |= dict.fromkeys(computed[-2:], True)
        self._new_states += 1

    def _states_along(self, hashes: Sequence[int]) -> Iterator[int]:
        """Their lengths, longest first. The engine looks only as far as the full blocks and the shortest partial."""
        full = self.tokens_in_blocks(hashes)
        partial = enumerate(hashes[full : full + self.block - 1], full + 1)
        reach = next((length for length, each in partial if each in self._states), full)
        return (length for length in range(reach, 0, -1) if hashes[length - 1] in self._states)

    def _forget_prefill_ends(self) -> None:
        """Or a shared prefix would run out of free ends.

        A prefill's state is nearly always taken at once. If not, it is overwritten by the time that the engine has used
        each of its empty states, and then overwritten each of the others.
        """
        while self._prefill_ends and self._new_states - next(iter(self._prefill_ends.values())) > 2 * self.most_states:
            self._ends.pop(self._prefill_ends.popitem(last=False)[0], None)


class NoPrefixIndex(PrefixIndex):
    """Without prefix caching the engine keeps nothing."""

    def record_blocks(self, computed: Sequence[int]) -> None:
        pass

    def record_exit(self, computed: Sequence[int], *, is_reply: bool, is_beam_search: bool) -> None:
        pass


def _refresh(record: OrderedDict[int, Any], key: int, value: object, capacity: int) -> None:
    record[key] = value
    record.move_to_end(key)
    if len(record) > capacity:
        record.popitem(last=False)
