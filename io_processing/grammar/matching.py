"""Whether a text matches a client's pattern, within bounds of time and memory."""

import math
import re
from functools import lru_cache
from typing import Any

import re2
import regex

_LONGEST_PATTERN = 5000
_MOST_STEPS = 10_000_000  # RE2's worst case is the size of its program times that of the text
_MOST_SECONDS = 0.05
_MOST_UNROLLED = 100_000  # characters; `regex` writes a repetition out as it compiles

# JavaScript's slashes around an anchored pattern, and what it and Python read differently.
_AMBIGUOUS = re.compile(r"^/\^|\$/[a-z]*$|\{,|\[\^?\]|\[\[:")
_AMBIGUOUS_BEYOND_ASCII = re.compile(r"\\[wdsb]", re.IGNORECASE)
_REPETITION = re.compile(r"(\))?\{(\d+)")
_VERBOSE_FLAG = re.compile(r"\(\?\w*x")  # under which blanks could hide a repetition
_ESCAPE_SET_OR_END = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|\$")


def is_ambiguous(pattern: str, text: str) -> bool:
    """Whether the answer may depend on the language that the pattern was written for."""
    return bool(_AMBIGUOUS.search(pattern) or (not text.isascii() and _AMBIGUOUS_BEYOND_ASCII.search(pattern)))


def search(pattern: str, text: str) -> bool | None:
    """None if the pattern cannot be read, or is too costly. Only what RE2 lacks, such as a lookaround, backtracks."""
    if len(pattern) > _LONGEST_PATTERN:
        return None
    try:
        if program := _linear(pattern):
            return bool(program.search(text)) if program.programsize * len(text.encode()) <= _MOST_STEPS else None
        program = _backtracking(pattern)
        return bool(program.search(text, timeout=_MOST_SECONDS)) if program else None
    except (TimeoutError, MemoryError, UnicodeError):
        return None


def _linear(pattern: str) -> Any:
    if _AMBIGUOUS.search(pattern):  # a grammar reads it as Python does
        return None
    options = re2.Options()
    options.log_errors, options.never_capture, options.max_mem = False, True, 1 << 19
    try:
        return re2.compile(re.sub(r"(?<!\\)\\u([0-9a-fA-F]{4})", r"\\x{\1}", pattern), options)
    except re2.error:
        return None


@lru_cache(maxsize=16)
def _backtracking(pattern: str) -> Any:
    if _VERBOSE_FLAG.search(pattern) or _unrolled_length(pattern) > _MOST_UNROLLED:
        return None
    # As in JavaScript, `$` does not match before a last newline, and `\d` and `\w` are ASCII.
    source = _ESCAPE_SET_OR_END.sub(lambda found: r"\Z" if found[0] == "$" else found[0], pattern)
    flags = regex.UNICODE if r"\p" in pattern.lower() else regex.ASCII
    try:
        return regex.compile(source, flags, cache_pattern=False)
    except (regex.error, ValueError, LookupError, OverflowError, RecursionError):
        return None


def _unrolled_length(pattern: str) -> float:
    """At most. Any repeated group is taken to hold the whole pattern."""
    counts = [(after_group, max(float(count), 1)) for after_group, count in _REPETITION.findall(pattern)]
    flat = len(pattern) + sum(count for after_group, count in counts if not after_group)
    return flat * math.prod(count for after_group, count in counts if after_group)
