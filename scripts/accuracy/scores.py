"""The report on a BFCL run."""

import math
import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence

from scripts.accuracy.results import CONTEXT_OVERFLOW, REQUEST_ERROR, Outcome
from scripts.support.tables import markdown

_Z = statistics.NormalDist().inv_cdf(0.975)


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the textbook one, it holds for small samples and near 0 or 1."""
    centre = right + _Z**2 / 2
    margin = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4)
    return max(0, (centre - margin) / (total + _Z**2)), min(1, (centre + margin) / (total + _Z**2))


def report(outcomes: Sequence[Outcome]) -> str:
    failed = sorted((outcome for outcome in outcomes if outcome.failure), key=lambda outcome: outcome.id)
    reasons = "\n".join(f"- {it.id} ({it.failure}): {textwrap.shorten(it.reason, 400)}" for it in failed)
    kinds = Counter(str(outcome.failure) for outcome in failed).most_common()
    categories = sorted({outcome.category for outcome in outcomes})
    rows = [_row(name, [outcome for outcome in outcomes if outcome.category == name]) for name in categories]
    header = [
        "Category",
        "Right",
        "Accuracy (95% interval)",
        "Seconds a request",
        "Request errors",
        "Overflows",
        "Breaches",
    ]
    totals = markdown(header, [*rows, _row("all", outcomes)])
    sections = [reasons, markdown(["Failure", "Cases"], kinds)] if failed else []
    if breaches := Counter(kind for outcome in outcomes for kind in outcome.breach_kinds).most_common():
        sections.append(markdown(["Breach", "Cases"], breaches))
    return "\n\n".join([*sections, totals])


def _row(name: str, outcomes: Sequence[Outcome]) -> list[object]:
    failures = Counter(outcome.failure for outcome in outcomes)
    right, total = failures[None], len(outcomes)
    low, high = wilson_interval(right, total)
    seconds = [request for outcome in outcomes for request in outcome.seconds]
    return [
        name,
        f"{right} of {total}",
        f"{right / total:.0%} ({low:.0%} to {high:.0%})",
        f"{statistics.fmean(seconds):.2f}" if seconds else "",
        failures[REQUEST_ERROR],
        failures[CONTEXT_OVERFLOW],
        sum(len(outcome.breaches) for outcome in outcomes),
    ]
