"""Which BFCL cases a run takes."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

DEFAULT_CATEGORIES = "simple_python,multiple,parallel,irrelevance"
REGISTRY_NAME = "served-model-FC"  # the harness reads "_" in such a name back as "/"
POOLS = ("all", "held-out", "tuning")


@dataclass(frozen=True)
class Case:
    """`messages` and `tools` are those of the first request that the harness sends for it."""

    id: str
    category: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


def pool_of(case_id: str) -> str:
    """A fifth of the cases are for tuning. No seed moves a case, so a held-out score stays held out."""
    return "tuning" if _rank("pool", case_id) % 5 == 0 else "held-out"


def sample(cases: Iterable[Case], size: int | None, seed: int, pool: str = "all") -> list[Case]:
    """Draw from each category in turn. A larger sample begins with the smaller one, so a run can be extended."""
    categories: dict[str, list[Case]] = {}
    for case in cases:
        if pool in ("all", pool_of(case.id)):
            categories.setdefault(case.category, []).append(case)
    shuffled = [sorted(categories[name], key=lambda case: _rank(seed, case.id)) for name in sorted(categories)]
    return [case for turn in zip_longest(*shuffled) for case in turn if case][:size]


def _rank(salt: object, case_id: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{salt}/{case_id}".encode()).digest())
