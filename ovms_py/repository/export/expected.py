"""What the source model computes on the samples, as one stage leaves it for another."""

from dataclasses import dataclass, field

import numpy
from numpy.typing import NDArray

Values = NDArray[numpy.float32]


@dataclass(frozen=True)
class Seen:
    logprobs: Values = field(default_factory=lambda: numpy.empty(0, numpy.float32))  # a row for each picture
    obstacle: str = ""


@dataclass(frozen=True)
class Expected:
    ids: list[list[int]]  # of each of the varied texts
    passage: list[int]
    # Logits at each place of the passage, or each document's score, or its hidden states padded with zeros.
    values: Values = field(default_factory=lambda: numpy.empty(0, numpy.float32))
    missing: list[str] = field(default_factory=list)  # weights that the output needs and the source lacks
    obstacle: str = ""  # why the source could not be run
    seen: Seen = field(default_factory=Seen)
