"""Compare two servers case by case, on the cases that both have answered.

  scripts/bfcl compare .results/bfcl --against .results/llama

Each side may be several runs of scripts/bfcl. The odds are those of so lopsided a split if neither server were better.
"""

import json
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from scripts.accuracy.results import OUTCOMES, Outcome
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.tables import markdown

Pair = tuple[Outcome, Outcome]

_HEADER = ("Group", "Cases", "First right", "Second right", "Only first", "Only second", "Odds", "Cases with a breach")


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
    return "\n\n".join([*sections, markdown(_HEADER, [*map(_row, groups, groups.values()), _row("all", pairs)])])


def _group(category: str) -> str:
    if "relevance" in category:
        return "relevance and irrelevance"
    return next((group for group in ("multi_turn", "live") if category.startswith(group)), "non_live")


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
    print(report(_read(arguments.first), _read(arguments.against)))
    return 0


if __name__ == "__main__":
    run(main)
