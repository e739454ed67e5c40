"""Compare two servers case by case, on the cases that both have answered.

  scripts/bfcl compare .results/bfcl --against .results/llama

Each side may be several runs of scripts/bfcl. The odds are those of so lopsided a split if neither server were better.
To see what retries do, put a run with them first and one with --no-aids second.
"""

import json
import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from scripts.accuracy import aids, breaches
from scripts.accuracy.results import CONTEXT_OVERFLOW, OUTCOMES, REQUEST_ERROR, Outcome, stored_settings
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.tables import markdown

Pair = tuple[Outcome, Outcome]

_HEADER = ("Group", "Cases", "First right", "Second right", "Only first", "Only second", "Odds", "Cases with a breach")
_FATES = _RIGHT, _BOTH_RIGHT, _WRONG, _WORDS, _BREACH, _FAILED = (
    "Made right",
    "Right in both",
    "Wrong call that fits",
    "Wrong, in words",
    "Still a breach",
    "Request failed",
)


def odds(wins: int, losses: int) -> float:
    """The two-sided sign test, which is McNemar's exact test."""
    tail = sum(math.comb(wins + losses, count) for count in range(min(wins, losses) + 1))
    return min(1, 2 * tail / (1 << (wins + losses)))


def report(first: Mapping[str, Outcome], second: Mapping[str, Outcome]) -> str:
    pairs = [(first[case], second[case]) for case in sorted(first.keys() & second.keys())]
    if not pairs:
        raise ScriptError("The two sides have no case in common.")
    groups: dict[str, list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(_group(pair[0].category), []).append(pair)
    lists = {
        "Only the first misses": [
            (ours.id, ours.reason) for ours, theirs in pairs if ours.failure and not theirs.failure
        ],
        "Only the second misses": [
            (ours.id, theirs.reason) for ours, theirs in pairs if theirs.failure and not ours.failure
        ],
        "The first breaks a schema": [(ours.id, breach) for ours, _ in pairs for breach in ours.breaches],
    }
    sections = [
        "\n".join([f"{title}:", *(f"- {case}: {textwrap.shorten(why, 600)}" for case, why in rows)])
        for title, rows in lists.items()
        if rows
    ]
    if breaching := [pair for pair in pairs if pair[1].breaches]:
        sections.append(_fates(breaching))
    return "\n\n".join([*sections, markdown(_HEADER, [*map(_row, groups, groups.values()), _row("all", pairs)])])


def _fates(pairs: Sequence[Pair]) -> str:
    """What the first side did where the second broke a schema. A case with several kinds is in several rows."""
    if any(outcome.calls is None for pair in pairs for outcome in pair):
        return "A run was scored before undeclared arguments were counted. Repeat its command to score it again."
    kinds = {kind: [pair for pair in pairs if kind in pair[1].breach_kinds] for kind in breaches.KINDS}
    counts = {kind: Counter(_fate(*pair) for pair in some) for kind, some in {**kinds, "any": pairs}.items() if some}
    rows = [[kind, count.total(), *(count[fate] for fate in _FATES)] for kind, count in counts.items()]
    return markdown(["The second's breach", "Cases", *_FATES], rows)


def _fate(first: Outcome, second: Outcome) -> str:
    if first.breaches:
        return _BREACH
    if not first.failure:
        return _RIGHT if second.failure else _BOTH_RIGHT
    if first.failure in (REQUEST_ERROR, CONTEXT_OVERFLOW):
        return _FAILED
    return _WRONG if first.calls else _WORDS


def _group(category: str) -> str:
    if "relevance" in category:
        return "relevance and irrelevance"
    return next((group for group in ("multi_turn", "memory", "live") if category.startswith(group)), "non_live")


def _row(name: str, pairs: Sequence[Pair]) -> list[object]:
    sides = list(zip(*pairs, strict=True))
    first, second = ({outcome.id for outcome in side if not outcome.failure} for side in sides)
    wins, losses = len(first - second), len(second - first)
    breaching = " and ".join(str(sum(bool(outcome.breaches) for outcome in side)) for side in sides)
    return [name, len(pairs), len(first), len(second), wins, losses, f"{odds(wins, losses):.2f}", breaching]


def _read(folders: Sequence[Path]) -> dict[str, Outcome]:
    try:
        rows = [row for folder in folders for row in json.loads((folder / OUTCOMES).read_bytes())]
    except OSError as error:
        raise ScriptError(f"{error.filename} cannot be read. Has scripts/bfcl finished there?") from error
    return {row["id"]: Outcome(**row) for row in rows}


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("bfcl compare", __doc__)
    parser.add_argument("first", type=Path, nargs="+", metavar="FOLDER")
    parser.add_argument("--against", type=Path, nargs="+", metavar="FOLDER", required=True)
    arguments = parser.parse_args(argv)
    print(report(_read(arguments.first), _read(arguments.against)), end="\n\n")
    for folder in (*arguments.first, *arguments.against):
        print(f"Aids in {folder}: {aids.describe(stored_settings(folder))}")
    return 0


if __name__ == "__main__":
    run(main)
