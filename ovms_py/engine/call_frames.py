"""Where a reply stands in the outlines of its tools' calls."""

from collections.abc import Sequence

from ovms_py.engine.protocol import Outline
from ovms_py.engine.token_text import LONGEST, as_text, ends_of, longest_ending, shared_start

_VALUE, _NEXT_OUTLINE = "\U0010fffe", "\U0010ffff"  # past every vocabulary


class CallFrames:
    def __init__(self, outlines: Sequence[Outline]) -> None:
        texts = [_VALUE.join(["", *map(as_text, outline), ""]) for outline in outlines]
        self._opening = _VALUE + shared_start(texts)[1:].partition(_VALUE)[0]  # of any call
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
        return shared_start(map(self._run_from, self._places))

    def after_value(self) -> str:
        starts = (place + 1 for place in self._places)
        return shared_start(self._run_from(start) for start in starts if self._outlines[start] != _NEXT_OUTLINE)

    def follow(self, token: str) -> None:
        self._ending = longest_ending((self._ending + token)[-LONGEST:], self._outlines)
        # One token says something only where a run begins.
        match = _VALUE + token if len(self._ending) == 1 else self._ending
        if match and (places := self._find(match)):
            self._places, self.match, self._unmatched = places, match, ""
        else:
            self.match, self._unmatched = "", (self._unmatched + token)[-LONGEST:]

    def _find(self, match: str) -> list[int]:
        """The call goes on, or another one opens."""
        outlines = self._outlines
        if not self._places:
            return list(ends_of(match, outlines))
        spans = ((max(0, place + 1 - len(match)), outlines.index(_NEXT_OUTLINE, place)) for place in self._places)
        ahead = {start + len(match) for span in spans if (start := outlines.find(match, *span)) >= 0}
        if ahead or match not in self._opening:
            return sorted(ahead)
        opened = self._opening[: self._opening.index(match) + len(match)]
        return list(ends_of(_NEXT_OUTLINE + opened, outlines))

    def _run_from(self, at: int) -> str:
        return self._outlines[at : self._outlines.index(_VALUE, at)]
