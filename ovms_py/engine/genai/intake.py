"""What the engine is given before each step, so that its prefix cache never changes a reply.

The engine offers a block for reuse before it has computed it, and lets two sequences write to one part-filled block.
So it gets only as much of a prompt as one step can read, and a job waits while another may hold a block that it could
be handed. docs/operations.md lists the faults.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ovms_py.engine.genai.ledger import Ledger, marks_of
from ovms_py.engine.genai.negative_ids import NegativeIds
from ovms_py.engine.protocol import Generate, Sampling

_PIECE_WITH_IMAGES = 2048  # tokens; for each piece, the engine encodes all the images up to its end again
_STALL_SECONDS = 0.8  # that a step which reads a prompt may keep other replies waiting
_CLEARINGS = 2  # the first makes sure that the engine finds the state for the second


@dataclass(eq=False)
class Run:
    """One request to the engine: a job's reply, or a prompt that is only read on the way to it."""

    job: int
    task: Generate
    marks: list[int]  # of the prompt, and then of the reply
    width: int  # the tokens that it adds to a step once it writes
    taken_ends: set[int]  # of earlier sequences, whose last block it may have taken up
    is_reply: bool
    blind_steps: int = 0  # a beam search shows no token until it ends, so this counts down its longest prefill
    cached: int = 0  # of the prompt, when its job began
    reply: list[int] = field(default_factory=list)
    whole: Generate | None = None  # if it writes one token at a time: all that its job has left to do

    @property
    def written(self) -> int:
        return len(self.reply)

    @property
    def is_reading(self) -> bool:
        return self.blind_steps > 0 if self.task.sampling.best_of > 1 else not self.written

    @property
    def computed(self) -> int:
        return len(self.task.prompt) + max(0, self.written - 1)

    @property
    def claims(self) -> set[int]:
        """The marks that a block which it writes to may go by. The engine renames one at the second token."""
        return {self.marks[self.computed - 1], *(self.taken_ends if self.written < 2 else ())}

    def extend(self, tokens: Sequence[int]) -> None:
        self.marks += marks_of(tokens, self.marks[-1])
        self.reply += tokens


@dataclass(eq=False)
class _Waiting:
    task: Generate
    marks: list[int]
    width: int
    whole: Generate | None
    read: int = 0
    cached: int | None = None  # known once its first run starts
    clearings: list[int] = field(default_factory=list)  # for each, the serial number of the end that it was for


class Intake:
    def __init__(
        self, step_tokens: int, ledger: Ledger | None, states: int | None, ids: NegativeIds, *, hides_replies: bool
    ) -> None:
        """`ledger` is None without prefix caching. `states` is how many recurrent states a hybrid model has room for.

        A block of speculated tokens stays filed under those that were rejected. So with `hides_replies`, a prompt ends
        in a negative id. One with a repetition penalty cannot, and gets one token a run, which leaves nothing rejected.
        """
        self.waiting: dict[int, _Waiting] = {}
        self._step_tokens, self._ledger, self._states = step_tokens, ledger, states
        self.ids, self._hides_replies = ids, hides_replies
        self._brisk_tokens = step_tokens  # what a step reads in _STALL_SECONDS, going by the last one
        self._admitted = 0  # unread tokens, for the coming step

    def accept(self, job: int, task: Generate, width: int) -> None:
        whole = None
        if self._ledger and task.sampling.cache_salt:
            task = replace(task, prompt=self.ids.salted(task.prompt, task.sampling.cache_salt))
        elif self._hides_replies and task.sampling.penalises_repetition:
            whole, task = task, replace(task, max_tokens=1)
        elif self._hides_replies:
            task = replace(task, prompt=self.ids.ending_negative(task.prompt))
        self.waiting[job] = _Waiting(task, _marks(task), width, whole)

    def is_exposed(self, run: Run) -> bool:
        """Whether the cache may list a block of it that is not computed yet. Until then it must not be cancelled."""
        return self._ledger is not None and run.is_reading

    def admit(self, running: Collection[Run]) -> Iterator[Run]:
        """The runs to add before the next step, oldest job first."""
        if not self.waiting or any(map(self.is_exposed, running)):
            return
        starting: list[Run] = []
        room = self._step_tokens - sum(run.width for run in running)
        if running:
            room = min(room, self._brisk_tokens)
        for job, waiting, ends in self._unhindered(running, starting):
            if not self._has_place(waiting, [*running, *starting]):
                return
            unread = max(1, len(waiting.marks) - self._cached_tokens(waiting)) if self._ledger else 0
            is_beam_search = waiting.task.sampling.best_of > 1
            if starting and (is_beam_search or (unread > room and not self._can_split(room))):
                return
            if waiting.cached is None:
                waiting.cached = min(self._cached_tokens(waiting), len(waiting.marks) - 1)
            if self._ledger and (prompt := self._to_read_first(self._ledger, waiting, unread, room)):
                images = [image for image in waiting.task.images if image.end <= len(prompt)]
                piece = Generate(prompt, 1, 0, Sampling(), images=images)
                self._resume(marks := _marks(piece))
                self._admitted += len(prompt) - (len(waiting.marks) - unread)
                yield Run(job, piece, marks, 1, ends, is_reply=False)
                return
            del self.waiting[job]
            cached = self._resume(waiting.marks) or waiting.cached
            steps = 1 if self._states else math.ceil(len(waiting.marks) / max(1, room))
            run = Run(job, waiting.task, waiting.marks, waiting.width, ends, True, steps, cached, whole=waiting.whole)
            starting.append(run)
            yield starting[-1]
            if is_beam_search:
                return
            room -= unread
            self._admitted += unread

    def time_step(self, seconds: float) -> None:
        if self._ledger and not self._states and self._admitted >= self._ledger.block:
            self._brisk_tokens = max(self._ledger.block, int(self._admitted * _STALL_SECONDS / seconds))
        self._admitted = 0

    def record(self, run: Run, *, has_left: bool) -> None:
        """Call it when a run has read its prompt, and when it leaves the engine."""
        if self._ledger:
            computed = run.marks[: run.computed]
            self._ledger.record_blocks(computed)
            if has_left and (run.is_reply or self._states):
                self._ledger.record_end(computed, branches=run.task.sampling.best_of > 1)
            if has_left and self._states:
                self._ledger.record_state(computed, self._states)

    def restart(self, run: Run, task: Generate) -> Run:
        """What takes the place of `run`, which has left the engine empty. One prompt begins with the other."""
        assert self._ledger
        self.record(run, has_left=True)
        shared = min(len(run.task.prompt), len(task.prompt))
        marks = run.marks[:shared] + marks_of(task.prompt[shared:], run.marks[shared - 1])
        return Run(run.job, task, marks, run.width, self._ledger.ends_along(marks), is_reply=True, cached=run.cached)

    def _resume(self, marks: Sequence[int]) -> int:
        return self._ledger.take_state(marks) if self._ledger and self._states else 0

    def _unhindered(self, running: Collection[Run], starting: list[Run]) -> Iterator[tuple[int, _Waiting, set[int]]]:
        """The waiting jobs that cannot be handed another's block, each with the ends that it may take up."""
        claims = set[int]().union(*(run.claims for run in running))
        held: set[int] = set()  # so that later jobs cannot keep an earlier one waiting for ever
        for job, waiting in list(self.waiting.items()):
            if not self._ledger:
                yield job, waiting, set()
                continue
            marks = waiting.marks
            ends = self._ledger.ends_along(marks)
            rivals = (run for run in starting if not (self._twins_write_alike and run.marks == marks))
            is_free = claims.isdisjoint(marks) and all(ends.isdisjoint(run.taken_ends) for run in rivals)
            if is_free and held.isdisjoint({marks[-1], *ends}):
                yield job, waiting, ends
            else:
                held.update(marks)

    @property
    def _twins_write_alike(self) -> bool:
        """Equal prompts can share a block, unless each advances a recurrent state or adds its speculated tokens."""
        return not self._states and not self._hides_replies

    def _has_place(self, waiting: _Waiting, others: Sequence[Run]) -> bool:
        width = waiting.width + sum(run.width for run in others)
        return not others or width <= min(self._step_tokens, self._states or self._step_tokens)

    def _can_split(self, room: int) -> bool:
        """The cache carries a prompt from one piece to the next. A recurrent state left there could be misread."""
        return self._ledger is not None and not self._states and room >= self._ledger.block

    def _cached_tokens(self, waiting: _Waiting) -> int:
        return max(waiting.read, self._ledger.cached_tokens(waiting.marks)) if self._ledger and not self._states else 0

    def _to_read_first(self, ledger: Ledger, waiting: _Waiting, unread: int, room: int) -> Sequence[int] | None:
        if self._states:
            return _clearing(ledger, waiting)
        prompt = waiting.task.prompt
        end = _piece_end(waiting.task, self._cached_tokens(waiting), room, ledger.block)
        if unread <= room or end >= len(prompt):
            return None
        waiting.read = end
        return self.ids.ending_negative([*prompt[:end], 0]) if self._hides_replies else prompt[:end]


def _marks(task: Generate) -> list[int]:
    """All images have the same tokens. To the engine's cache they differ, from just inside their frame."""
    tokens = list(task.prompt)
    for image in task.images:
        tokens[image.start + 1] = hash(image.digest)
    return marks_of(tokens)


def _piece_end(task: Generate, start: int, room: int, block: int) -> int:
    """On the edge of a block, and never inside an image."""
    end = start + max(1, room // block) * block
    if task.images and end > (first := task.images[0].start):
        if first - start >= block:
            return first // block * block
        end = max(end, start + _PIECE_WITH_IMAGES)
    for image in task.images:
        if image.start < end < image.end:
            end = math.ceil(image.end / block) * block
    return end


def _clearing(ledger: Ledger, waiting: _Waiting) -> Sequence[int] | None:
    """A prompt that uses up a recurrent state which ends just where the job's does.

    The engine would restore that state, and then read the last token into it a second time.
    """
    serial = ledger.ending_at(waiting.marks)
    if not serial or waiting.clearings.count(serial) >= _CLEARINGS:
        return None
    waiting.clearings.append(serial)
    padding = [0] * (-len(waiting.marks) % ledger.block)
    # It must not end where another did, or the same would happen to it.
    tails = ([*padding, *[0] * count, token] for count in itertools.count() for token in range(1, ledger.block))
    tail = next(tail for tail in tails if not ledger.ends_along(marks_of(tail, waiting.marks[-1])[-1:]))
    return [*waiting.task.prompt, *tail]
