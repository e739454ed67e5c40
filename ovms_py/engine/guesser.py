"""What a reply will say next, where that is nearly certain: the frame of a call, or more of what it is copying.

A wrong guess wastes a whole step, so a guess stops where the model has a choice. Tokens are held as characters, which
makes each search one call of `str.find`.
"""

from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix

from ovms_py.engine.protocol import Outline

LONGEST = 32  # tokens, of a guess and of a match
_SHORTEST_COPY = 4  # tokens that must match, until guesses fail
_VALUE, _NEXT_TOOL = "\U0010fffe", "\U0010ffff"  # past every vocabulary


class Guesser:
    def __init__(self, prompt: Sequence[int], outlines: Sequence[Outline]) -> None:
        self._text, self._prompt_length = _as_text(prompt), len(prompt)
        texts = (_VALUE.join(["", *map(_as_text, outline), ""]) for outline in outlines)
        self._outlines = _NEXT_TOOL.join(["", *texts, ""])
        self._place: int | None = None  # in the outlines, once the tool is known
        self._misleading: set[str] = set()  # matches in the outlines that led to nothing
        self._shortest_copy = _SHORTEST_COPY
        self._match: str | None = None  # in the outlines, if the last guess came from there

    def extend(self, tokens: Iterable[int]) -> None:
        self._text += _as_text(tokens)

    def guess(self) -> list[int]:
        outlined = self._outlined()
        return list(map(ord, (self._copied() if outlined is None else outlined)[:LONGEST]))

    def learn(self, kept: int, guessed: int) -> None:
        if self._match:
            self._misleading |= set() if kept else {self._match}
        elif kept == guessed:
            self._shortest_copy = max(_SHORTEST_COPY, self._shortest_copy // 2)
        elif kept < _SHORTEST_COPY:
            self._shortest_copy = min(LONGEST, self._shortest_copy * 2)

    def _outlined(self) -> str | None:
        """Up to the next value, or to where the tools that are still possible differ."""
        self._match = None
        reply = self._text[max(self._prompt_length, len(self._text) - LONGEST) :]
        match = _longest_ending(reply, self._outlines)
        if len(match) == 1:  # one token says something only where a run begins
            match = _VALUE + match
        ends = list(_ends(match, self._outlines)) if match and match not in self._misleading else []
        if self._place is not None:  # the call goes on, or another one opens
            ahead = range(self._place + 1, self._outlines.index(_NEXT_TOOL, self._place))
            ends = [end for end in ends if end in ahead][:1] or list(filter(self._is_in_opening, ends))
        if not ends:
            return None
        self._match, self._place = match, ends[0] if len(ends) == 1 else self._place
        return commonprefix([self._outlines[end : self._outlines.index(_VALUE, end)] for end in ends])  # noqa: RUF071

    def _is_in_opening(self, at: int) -> bool:
        return self._outlines[self._outlines.rindex(_VALUE, 0, at) - 1] == _NEXT_TOOL

    def _copied(self) -> str:
        """What followed the latest such text. The longer the match, the further it is trusted."""
        earlier = self._text[:-1]
        match = _longest_ending(self._text[-LONGEST:], earlier, self._shortest_copy)
        start = earlier.rfind(match) + len(match)
        return self._text[start : start + len(match)]


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def _longest_ending(text: str, within: str, shortest: int = 1) -> str:
    found = ""
    for length in range(shortest, len(text) + 1):
        if text[-length:] not in within:
            break
        found = text[-length:]
    return found


def _ends(part: str, text: str) -> Iterator[int]:
    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        yield start + len(part)
