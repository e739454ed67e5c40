"""Tokens held as characters, which makes each search among them one call of `str.find`."""

from collections.abc import Iterable, Iterator
from os.path import commonprefix

LONGEST = 32  # tokens, of a guess and of a match


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def shared_start(texts: Iterable[str]) -> str:
    return commonprefix(list(texts))  # noqa: RUF071


def longest_ending(text: str, within: str, shortest: int = 1) -> str:
    found = ""
    for length in range(shortest, len(text) + 1):
        if text[-length:] not in within:
            break
        found = text[-length:]
    return found


def ends_of(part: str, text: str) -> Iterator[int]:
    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        yield start + len(part)
