"""Which rows of a step's logits are whose. The engine does not say.

It lays its sequences out in the order in which it was given them, and leaves out those that sit the step out. So each
subsequence of the batch goes to the next running sequence that it fits, by its position and its tokens. If anything is
left over, no row is touched, and only the jobs that needed theirs fail.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ovms_py.engine.genai.batching.sequence import Sequence
from ovms_py.engine.genai.rewrites.logits_hook import Batch, observed_by

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Subsequence:
    start: int  # positions in its sequence
    end: int
    ids: list[int] | None


def step_with_logits(step: Callable[[], None], running: Iterable[Sequence], *, prefills_alone: bool) -> None:
    """`running` is in the engine's order. Without split-fuse, the engine `prefills_alone` while the others wait."""
    sequences = [sequence for sequence in running if sequence.is_running]
    for sequence in sequences:
        sequence.collect()
    with observed_by(partial(_observe, sequences, prefills_alone)):
        step()
    for sequence in sequences:
        sequence.collect()


def _observe(sequences: list[Sequence], prefills_alone: bool, batch: Batch) -> None:
    try:
        _hand_out(batch, _owners(batch, sequences, prefills_alone))
    except Exception:  # or the whole step would fail
        logger.exception("The logits of a step could not be read")
        for sequence in sequences:
            sequence.has_lost_logits |= sequence.needs_logits


def _hand_out(batch: Batch, owners: list[tuple[Sequence, _Subsequence]]) -> None:
    has_all_rows = len(batch.logits) == batch.bounds[-1]
    counts = [
        part.end - part.start if has_all_rows or owner.echoes else int(part.end >= len(owner.task.prompt))
        for owner, part in owners
    ]
    if sum(counts) != len(batch.logits):
        raise LookupError(f"{len(batch.logits)} rows are there for {sum(counts)} tokens")
    done = 0
    for (owner, part), count in zip(owners, counts, strict=True):
        rows = batch.logits[done : (done := done + count)]
        owner.cached = owner.cached and min(owner.cached, part.start)  # which was an estimate
        if owner.prompt_scores:
            owner.prompt_scores.record(rows, part.end)
        if part.end >= len(owner.task.prompt):
            owner.has_shown_prompt = True
            if owner.logits:
                owner.logits.process(rows[-1])


def _owners(batch: Batch, sequences: list[Sequence], prefills_alone: bool) -> list[tuple[Sequence, _Subsequence]]:
    bounds = batch.bounds.tolist()
    parts = [
        _Subsequence(start, start + last - first, None if batch.ids is None else batch.ids[first:last].tolist())
        for start, first, last in zip(batch.starts.tolist(), bounds[:-1], bounds[1:], strict=True)
    ]
    prefilling = [sequence for sequence in sequences if _reads_prompt(sequence)]
    for candidates in (prefilling, sequences) if prefills_alone else (sequences,):
        owners, rest = [], deque(parts)
        for sequence in candidates:
            for _ in range(1 if _reads_prompt(sequence) else sequence.task.sampling.best_of):
                if rest and _fits(sequence, rest[0]):
                    owners.append((sequence, rest.popleft()))
        if not rest:
            return owners
    raise LookupError(f"no sequence is at positions {rest[0].start} to {rest[0].end}")


def _reads_prompt(sequence: Sequence) -> bool:
    return not (sequence.has_shown_prompt if sequence.is_beam_search else sequence.written)


def _fits(sequence: Sequence, part: _Subsequence) -> bool:
    prompt = sequence.task.prompt
    if _reads_prompt(sequence):
        return part.end <= len(prompt) and part.ids in (None, list(prompt[part.start : part.end]))
    if sequence.is_beam_search:
        return part.start == part.end - 1 >= len(prompt)
    return part.start == part.end - 1 == sequence.computed and part.ids in (None, sequence.reply[-1:])
