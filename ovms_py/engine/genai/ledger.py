"""What the engine's prefix cache may hold, which the engine does not tell."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any


def marks_of(tokens: Iterable[int], after: int = 0) -> list[int]:
    """A number for each prefix of `tokens`. Two sequences share a mark where they are the same up to there."""
    return list(itertools.accumulate(tokens, lambda mark, token: hash((mark, token)), initial=after))[1:]


class Ledger:
    """Whole blocks are a guess, which only sizes steps. Ends include all that the engine can still hand out."""

    def __init__(self, block: int) -> None:
        self.block = block
        self.capacity = 1  # in blocks, once the engine has shown how many it has
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._ends: OrderedDict[int, int] = OrderedDict()  # each with the serial number of its latest recording
        self._branches: OrderedDict[int, int] = OrderedDict()
        self._states: OrderedDict[int, None] = OrderedDict()  # ends whose recurrent state nobody has taken up
        self._serials = itertools.count(1)

    def cached_tokens(self, marks: Sequence[int]) -> int:
        edges = marks[self.block - 1 :: self.block]
        return self.block * sum(1 for _ in itertools.takewhile(self._blocks.__contains__, edges))

    def take_state(self, marks: Sequence[int]) -> int:
        """How many of the tokens a hybrid model resumes from. A state serves one sequence, which changes it."""
        length = max((length for length, mark in enumerate(marks, 1) if mark in self._states), default=0)
        self._states.pop(marks[length - 1], None)
        return length if self.cached_tokens(marks) > length - self.block else 0

    def record_state(self, marks: Sequence[int], room: int) -> None:
        _renew(self._states, marks[-1], None, room)

    def ends_along(self, marks: Sequence[int]) -> set[int]:
        return self._ends.keys() & marks

    def ending_at(self, marks: Sequence[int]) -> int:
        """The serial number of the latest sequence that may have ended just where `marks` does, or 0."""
        branches = (self._branches[mark] for mark in self._branches.keys() & marks)
        return max((self._ends.get(marks[-1], 0), *branches))

    def record_blocks(self, marks: Sequence[int]) -> None:
        for mark in (*marks[self.block - 1 :: self.block], marks[-1]):
            _renew(self._blocks, mark, None, self.capacity)

    def record_end(self, marks: Sequence[int], *, branches: bool) -> None:
        """A beam search `branches`: it leaves ends that we never see, anywhere after its prompt."""
        # A block that was taken up and not filled may still go by its earlier end.
        for mark in self.ends_along(marks[-self.block :]):
            self._ends.move_to_end(mark)
        serial = next(self._serials)
        # By the time that an end has followed it for each token of the cache, the engine has overwritten this one.
        for record in (self._ends, self._branches) if branches else (self._ends,):
            _renew(record, marks[-1], serial, self.block * self.capacity)


def _renew(record: OrderedDict[int, Any], mark: int, value: object, capacity: int) -> None:
    record[mark] = value
    record.move_to_end(mark)
    if len(record) > capacity:
        record.popitem(last=False)
