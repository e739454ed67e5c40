"""What a reply will say next, where that is nearly certain: a call's frame, a value, or more of what it is copying.

A wrong guess wastes a whole step, so a guess stops where the model has a choice.
"""

from collections.abc import Iterable, Sequence

from ovms_py.engine.call_frames import CallFrames
from ovms_py.engine.protocol import Outline
from ovms_py.engine.token_text import LONGEST, as_text, longest_ending, shared_start

_SHORTEST_COPY = 4  # tokens that must match, until guesses fail


class Guesser:
    def __init__(self, prompt: Sequence[int], outlines: Sequence[Outline], values: Sequence[Sequence[int]]) -> None:
        self._text, self._frames, self._values = as_text(prompt), CallFrames(outlines), list(map(as_text, values))
        self._shortest_copy = _SHORTEST_COPY
        self._misleading: set[str] = set()  # clues that led to nothing
        self._clue: str | None = None  # of the last guess, unless that was a copy: a frame's match or a value's start

    def extend(self, tokens: Iterable[int]) -> None:
        for token in (text := as_text(tokens)):
            self._frames.follow(token)
        self._text += text

    def guess(self) -> list[int]:
        return list(map(ord, self._guess()[:LONGEST]))

    def learn(self, kept: int, guessed: int) -> None:
        if self._clue:
            self._misleading |= set() if kept else {self._clue}
        elif kept == guessed:
            self._shortest_copy = max(_SHORTEST_COPY, self._shortest_copy // 2)
        elif kept < _SHORTEST_COPY:
            self._shortest_copy = min(LONGEST, self._shortest_copy * 2)

    def _guess(self) -> str:
        frames = self._frames
        self._clue = frames.match or frames.value
        if self._clue and self._clue not in self._misleading:
            if frames.match:
                return frames.rest()
            if guess := self._rest_of_value(frames.value):
                return guess
        self._clue = None
        return self._copied()

    def _rest_of_value(self, written: str) -> str:
        """With the frame that follows it."""
        rests = [value[len(written) :] for value in self._values if value.startswith(written)]
        frame = self._frames.after_value()
        return shared_start(rest + frame for rest in rests)

    def _copied(self) -> str:
        """What followed the latest such text. The longer the match, the further it is trusted."""
        earlier = self._text[:-1]
        match = longest_ending(self._text[-LONGEST:], earlier, self._shortest_copy)
        start = earlier.rfind(match) + len(match)
        return self._text[start : start + len(match)]
