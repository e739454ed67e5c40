"""What a coding agent sends: a file to change a little, and its long first prompt."""

import itertools
from collections.abc import Iterator

SUBJECTS = ("invoice", "parcel", "ticket", "sensor", "lesson", "recipe")

_FILE = '''\
import csv
from pathlib import Path


def load_{0}s(path):
    """Read every {0} from a spreadsheet, and skip the blank rows."""
    with Path(path).open(newline="") as file:
        return [row for row in csv.DictReader(file) if any(row.values())]


def overdue({0}s, today, grace_days=14):
    late = []
    for {0} in {0}s:
        age = today - int({0}["day"])
        if age > grace_days and {0}["state"] != "closed":
            late.append({0})
    return sorted(late, key=lambda {0}: {0}["owner"])
'''

_AREAS = ("build", "tests", "storage", "network", "parser", "docs", "release", "logging", "billing", "search", "cache")
_HABITS = (
    "read the whole file before you change it, and keep its style",
    "run the narrowest test first, and report the command that failed",
    "ask before you delete anything that is not under version control",
    "prefer a small function with a clear name to a comment",
    "never print a secret, even when a tool's result shows one",
    "keep each commit to one change, and say why it was needed",
    "look for an existing helper before you write a new one",
)


def edit_request(subject: str) -> str:
    return (
        f"```python\n{_FILE.format(subject)}```\nChange grace_days to 30. Reply with the whole file, and nothing else."
    )


def house_rules() -> Iterator[str]:
    """Endless lines of a system prompt."""
    for number, area, habit in zip(itertools.count(1), itertools.cycle(_AREAS), itertools.cycle(_HABITS)):
        yield f"{number}. In src/{area}/part_{number * 37 % 101}.py, {habit}.\n"
