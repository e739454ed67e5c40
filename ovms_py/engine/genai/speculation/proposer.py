"""Draft tokens, where the reply is nearly certain: a call's fixed syntax, a value, or more of a text that it copies.

A rejected draft wastes a whole step, so a draft stops where the model has a choice. Tokens are held as characters,
which makes each search among them one call of `str.find`.
"""

from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix

from ovms_py.engine.protocol import Outline

LONGEST_DRAFT = 32  # tokens; also the longest match that is looked for
_SHORTEST_COPY = 4  # tokens that must match, until drafts are rejected
_VALUE, _NEXT_OUTLINE = "\U0010fffe", "\U0010ffff"  # past every vocabulary


class Proposer:
    def __init__(self, prompt: Sequence[int], outlines: Sequence[Outline], values: Sequence[Sequence[int]]) -> None:
        self._text, self._call, self._values = _as_text(prompt), _CallTracker(outlines), list(map(_as_text, values))
        self._shortest_copy = _SHORTEST_COPY
        self._misleading: set[str] = set()  # clues whose drafts were rejected whole
        self._clue: str | None = None  # what the last draft followed in a call; None if it was a copy

    def extend(self, tokens: Iterable[int]) -> None:
        for token in (text := _as_text(tokens)):
            self._call.follow(token)
        self._text += text

    def propose(self) -> list[int]:
        return list(map(ord, self._draft()[:LONGEST_DRAFT]))

    def learn(self, accepted: int, proposed: int) -> None:
        if self._clue:
            self._misleading |= set() if accepted else {self._clue}
        elif accepted == proposed:
            self._shortest_copy = max(_SHORTEST_COPY, self._shortest_copy // 2)
        elif accepted < _SHORTEST_COPY:
            self._shortest_copy = min(LONGEST_DRAFT, self._shortest_copy * 2)

    def _draft(self) -> str:
        call = self._call
        self._clue = call.match or call.value
        if self._clue and self._clue not in self._misleading:
            if call.match:
                return call.rest()
            if draft := self._rest_of_value(call.value):
                return draft
        self._clue = None
        return self._copied()

    def _rest_of_value(self, written: str) -> str:
        """With the syntax that follows it."""
        rests = [value[len(written) :] for value in self._values if value.startswith(written)]
        syntax = self._call.after_value()
        return _shared_start(rest + syntax for rest in rests)

    def _copied(self) -> str:
        """What followed the latest earlier text like the reply's end. The longer the match, the longer the draft."""
        earlier = self._text[:-1]
        match = _longest_ending(self._text[-LONGEST_DRAFT:], earlier, self._shortest_copy)
        start = earlier.rfind(match) + len(match)
        return self._text[start : start + len(match)]


class _CallTracker:
    """Where a reply stands in the outlines of its tools' calls."""

    def __init__(self, outlines: Sequence[Outline]) -> None:
        texts = [_VALUE.join(["", *map(_as_text, outline), ""]) for outline in outlines]
        self._opening = _VALUE + _shared_start(texts)[1:].partition(_VALUE)[0]  # of any call
        self._outlines = _NEXT_OUTLINE.join(["", *texts, ""])
        self._places: list[int] = []  # one in each outline that is still possible
        self._ending = ""  # the longest of the reply that any outline has
        self._unmatched = ""  # the reply since it reached those places
        self.match = ""  # what led there, if the reply has not gone on since

    @property
    def value(self) -> str:
        """As much as the reply has written of one."""
        is_in_value = self._places and all(self._outlines[place] == _VALUE for place in self._places)
        return self._unmatched if is_in_value else ""

    def rest(self) -> str:
        """Up to the next value, or to where the outlines that are still possible differ."""
        return _shared_start(map(self._run_from, self._places))

    def after_value(self) -> str:
        starts = (place + 1 for place in self._places)
        return _shared_start(self._run_from(start) for start in starts if self._outlines[start] != _NEXT_OUTLINE)

    def follow(self, token: str) -> None:
        self._ending = _longest_ending((self._ending + token)[-LONGEST_DRAFT:], self._outlines)
        # One token says something only where a run begins.
        match = _VALUE + token if len(self._ending) == 1 else self._ending
        if match and (places := self._find(match)):
            self._places, self.match, self._unmatched = places, match, ""
        else:
            self.match, self._unmatched = "", (self._unmatched + token)[-LONGEST_DRAFT:]

    def _find(self, match: str) -> list[int]:
        """The call goes on, or another one opens."""
        outlines = self._outlines
        if not self._places:
            return list(_ends_of(match, outlines))
        spans = ((max(0, place + 1 - len(match)), outlines.index(_NEXT_OUTLINE, place)) for place in self._places)
        ahead = {start + len(match) for span in spans if (start := outlines.find(match, *span)) >= 0}
        if ahead or match not in self._opening:
            return sorted(ahead)
        opened = self._opening[: self._opening.index(match) + len(match)]
        return list(_ends_of(_NEXT_OUTLINE + opened, outlines))

    def _run_from(self, at: int) -> str:
        return self._outlines[at : self._outlines.index(_VALUE, at)]


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def _shared_start(texts: Iterable[str]) -> str:
    return commonprefix(list(texts))  # noqa: RUF071


def _longest_ending(text: str, within: str, shortest: int = 1) -> str:
    found = ""
    for length in range(shortest, len(text) + 1):
        if text[-length:] not in within:
            break
        found = text[-length:]
    return found


def _ends_of(part: str, text: str) -> Iterator[int]:
    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        yield start + len(part)
