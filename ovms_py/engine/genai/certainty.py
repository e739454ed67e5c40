"""Whether the engine's sampler would have picked a guessed token. All that it tells of one is its probability."""

import math
from collections.abc import Sequence

import numpy

from ovms_py.engine.protocol import Generate

_MARGIN = 1e-4  # for the rounding of 32-bit sums


def can_judge(task: Generate) -> bool:
    """Grammars, beams and penalties go by more than that probability. A seed must draw alike, guesses or none."""
    sampling = task.sampling
    has_penalty = sampling.penalises_reply or sampling.penalises_repetition
    is_judged = not sampling.temperature or (sampling.temperature <= 1 and sampling.seed is None)
    return is_judged and not (task.grammar or sampling.best_of > 1 or has_penalty)


def count_certain(task: Generate, logprobs: Sequence[float]) -> int:
    """How many guessed tokens stand, of those that begin the reply to `task`.

    Token `n` stands if a request that began there, with `n` added to the seed, would have to write it. The first that
    does not stand is drawn by just such a request, so the reply has the model's own distribution.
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
    # The sampler lays the tokens end to end, and wherever this one lies, it covers the middle.
    return bool(others < first_draw(seed) < 1 - others)


def first_draw(seed: int) -> float:
    """Of the engine's generator, the Mersenne Twister, between 0 and 1."""
    return int(numpy.random.RandomState(seed % 2**32).randint(2**32, dtype=numpy.uint32)) / 2**32
