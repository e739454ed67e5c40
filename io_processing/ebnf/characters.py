"""Sets of characters."""

from collections.abc import Iterable
from dataclasses import dataclass

from io_processing.ebnf.rules import NEVER, Row, escaped, literal

_LAST = 0x10FFFF


@dataclass(frozen=True)
class Characters:
    ranges: tuple[tuple[int, int], ...]  # of code points: inclusive, rising and apart

    @classmethod
    def spanning(cls, ranges: Iterable[tuple[int, int]]) -> "Characters":
        merged: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = merged[-1][0], max(last, merged[-1][1])
            else:
                merged.append((first, last))
        return cls(tuple(merged))

    @classmethod
    def of(cls, text: Iterable[str]) -> "Characters":
        return cls.spanning((ord(character), ord(character)) for character in text)

    def __or__(self, other: "Characters") -> "Characters":
        return self.spanning(self.ranges + other.ranges)

    def __invert__(self) -> "Characters":
        firsts, lasts = [0, *(last + 1 for _, last in self.ranges)], [*(first - 1 for first, _ in self.ranges), _LAST]
        return Characters(tuple((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last))

    def __sub__(self, other: "Characters") -> "Characters":
        return ~(~self | other)

    def __contains__(self, character: str) -> bool:
        return any(first <= ord(character) <= last for first, last in self.ranges)

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self.ranges)

    @property
    def row(self) -> Row:
        # A negated class is the cheaper, but XGrammar reads one correctly only if it lists nothing beyond ASCII.
        if self.ranges and self.ranges[-1][0] <= 0x80 and self.ranges[-1][1] == _LAST and ~self:
            return (f"[^{(~self)._listed()}]",)
        writable = self - _SURROGATES
        if len(writable) < 2:
            return literal(chr(writable.ranges[0][0])) if writable else NEVER
        return (f"[{writable._listed()}]",)

    def _listed(self) -> str:
        def spelled(code: int) -> str:
            return chr(code) if code < 0x80 and chr(code).isalnum() else escaped(code)

        # XGrammar prints a class and reads it again. So no hex digit may follow an escape, and no caret come first.
        ranges = sorted(self.ranges, key=lambda span: not 0x20 <= span[0] < 0x7F)
        if ranges[0][0] == ord("^") and (others := self - Characters.of("^")):
            ranges.insert(0, (others.ranges[0][0],) * 2)
        return "".join(spelled(first) + f"-{spelled(last)}" * (first < last) for first, last in ranges)


def between(first: str, last: str) -> Characters:
    return Characters.spanning([(ord(first), ord(last))] if first <= last else [])


_SURROGATES = between("\ud800", "\udfff")
ANY = between("\0", chr(_LAST))
CONTROL = between("\0", "\x1f")
DIGIT = between("0", "9")
WORD = DIGIT | between("a", "z") | between("A", "Z") | Characters.of("_")
