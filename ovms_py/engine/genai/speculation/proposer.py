"""Draft tokens, each with its chance: a call's fixed syntax, a value, or more of a text that the reply copies.

Tokens are held as characters, which makes each search among them one call of `str.find`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from os.path import commonprefix
from typing import NamedTuple

from ovms_py.engine.protocol import Generate, Outline

LONGEST_DRAFT = 32  # tokens; also the longest match that is looked for
_VALUE, _NEXT_OUTLINE = "\U0010fffe", "\U0010ffff"  # past every vocabulary

# How often each source of guesses is right, until the reply shows otherwise. From BFCL's tuning pool.
_COPY_HIT_RATES = (0.25, 0.5, 0.55, 0.65, 0.7, 0.75, 0.8, 0.9)  # after a match of 1, 2... tokens
_HIT_RATES = {"opening": 0.75, "syntax": 0.98, "value": 0.85}
_HIT_RATES |= {f"copy {length}": rate for length, rate in enumerate(_COPY_HIT_RATES, 1)}
_PRIOR_GUESSES = 6  # that those rates count as
_CHANCE_MATCH = 2  # tokens of a match that say nothing in a chat without tools, where short phrases recur
_SHORTEST_KEY = 3  # tokens, with the syntax before it
_CONTEXT_PER_STEP, _DEAREST_ATTENTION = 1600, 7


class _Guess(NamedTuple):
    chance: float
    token: str
    source: str


class Proposer:
    def __init__(self, request: Generate) -> None:
        self._request = request
        self._text, self._call = _as_text(request.prompt), _CallTracker(request.outlines, request.likely_values)
        self._match = self._text[-LONGEST_DRAFT:]  # no longer ending of the text occurs earlier in it
        self._guessed: list[list[_Guess]] = []  # for each of the tokens to come, by every source
        self._tries: Counter[str] = Counter()
        self._hits: Counter[str] = Counter()

    def propose(self, reply: Sequence[int], longest: int, least_chance: float) -> list[tuple[int, float]]:
        """Each token with the chance that `reply` goes on with it and all before it."""
        self._extend(reply[len(self._text) - len(self._request.prompt) :])
        longest = min(longest, LONGEST_DRAFT, self._request.max_tokens - len(reply) - 1)  # the step adds one
        earlier, call, chance = self._text[:-1], copy(self._call), 1.0
        self._match = match = _longest_ending(self._match, earlier)
        draft: list[tuple[int, float]] = []
        self._guessed = []
        while len(draft) < longest and (guesses := self._guesses(call, match, earlier)):
            self._guessed.append(guesses)
            token, chance = guesses[0].token, chance * _combined(guesses)
            if chance < least_chance or ord(token) in self._request.sampling.stop_token_ids:
                break
            draft.append((ord(token), chance))
            call.follow(token)
            match = _longest_ending((match + token)[-LONGEST_DRAFT:], earlier)
        return draft

    def _extend(self, tokens: Iterable[int]) -> None:
        for token in (text := _as_text(tokens)):
            self._learn(token)
            self._call.follow(token)
        self._text += text
        self._match = (self._match + text)[-LONGEST_DRAFT:]

    def _guesses(self, call: "_CallTracker", match: str, earlier: str) -> list[_Guess]:
        """The likeliest first. A copy is what followed the latest earlier text like the reply's end."""
        guesses = []
        source, candidates = call.next_tokens()
        for token, count in Counter(candidates).most_common(1):
            guesses.append(_Guess(self._hit_rate(source) * count / len(candidates), token, source))
        # The syntax before a value matches any earlier call, and says little of the value.
        length = len(match) if call.value is None else min(len(match), len(call.value))
        length = min(length - (0 if self._request.outlines else _CHANCE_MATCH), len(_COPY_HIT_RATES))
        if length > 0 and not (source == "syntax" and len(set(candidates)) == 1):
            source, token = f"copy {length}", self._text[earlier.rfind(match) + len(match)]
            guesses.append(_Guess(self._hit_rate(source), token, source))
        return sorted(guesses, key=lambda guess: -guess.chance)

    def _hit_rate(self, source: str) -> float:
        return (_HIT_RATES[source] * _PRIOR_GUESSES + self._hits[source]) / (_PRIOR_GUESSES + self._tries[source])

    def _learn(self, token: str) -> None:
        guesses = self._guessed.pop(0) if self._guessed else []
        self._tries.update(guess.source for guess in guesses)
        self._hits.update(guess.source for guess in guesses if guess.token == token)
        if guesses and guesses[0].token != token:
            self._guessed = []


def attention_cost(context: int) -> float:
    """What a draft of any length adds, in decoding steps: with several tokens, attention is far slower."""
    return min(_DEAREST_ATTENTION, context / _CONTEXT_PER_STEP)


def _combined(guesses: list[_Guess]) -> float:
    best, *others = guesses
    for other in others:
        if other.token == best.token:
            return 1 - (1 - best.chance) * (1 - other.chance)
    return best.chance


class _CallTracker:
    """Where a reply stands in the outlines of its tools' calls."""

    def __init__(self, outlines: Sequence[Outline], values: Sequence[Sequence[int]]) -> None:
        texts = [_VALUE.join(["", *map(_as_text, outline), ""]) for outline in outlines]
        self._opening = _VALUE + commonprefix(texts)[1:].partition(_VALUE)[0]  # noqa: RUF071 (of any call)
        self._outlines = _NEXT_OUTLINE.join(["", *texts, ""])
        self._values = list(map(_as_text, values))
        self._places: list[int] = []  # one in each outline that is still possible
        self._ending = ""  # the longest of the reply that any outline has
        self._unmatched = ""  # the reply since it reached those places

    @property
    def value(self) -> str | None:
        """As much as the reply has written of one."""
        return self._unmatched if self._after_value() else None

    def next_tokens(self) -> tuple[str, list[str]]:
        """The source of the guesses, and one for each way in which the call may go on."""
        outlines, written = self._outlines, self._unmatched
        if not self._places:
            return "opening", [] if written else list(self._opening[1:2])
        if not written:
            return "syntax", [outlines[place] for place in self._places if outlines[place] != _VALUE]
        after = self._after_value()
        rests = (value[len(written) :] for value in self._values if value.startswith(written))
        return "value", [token for rest in rests for token in (rest[0] * len(after) if rest else after)]

    def _after_value(self) -> list[str]:
        after = (self._outlines[place + 1] for place in self._places if self._outlines[place] == _VALUE)
        return [token for token in after if token != _NEXT_OUTLINE]

    def follow(self, token: str) -> None:
        self._ending = _longest_ending((self._ending + token)[-LONGEST_DRAFT:], self._outlines)
        places = self._find(self._ending) if len(self._ending) > 1 else []
        # One token says something only where a run begins.
        if self._ending and (places := places or self._find(_VALUE + token)):
            self._places, self._unmatched = places, ""
        else:
            self._unmatched = (self._unmatched + token)[-LONGEST_DRAFT:]

    def _find(self, match: str) -> list[int]:
        """The call goes on, or another one opens."""
        outlines = self._outlines
        if not self._places:
            return list(_ends_of(match, outlines))
        if ahead := self._first_after(match, (max(0, place + 1 - len(match)) for place in self._places)):
            return ahead
        if match not in self._opening:  # the parameters may be in another order
            starts = (outlines.rindex(_NEXT_OUTLINE, 0, place) for place in self._places)
            return self._first_after(match, starts) if len(match) >= _SHORTEST_KEY else []
        opened = self._opening[: self._opening.index(match) + len(match)]
        return list(_ends_of(_NEXT_OUTLINE + opened, outlines))

    def _first_after(self, match: str, starts: Iterable[int]) -> list[int]:
        """Where `match` ends in each outline that is still possible, looked for from its start."""
        spans = zip(starts, (self._outlines.index(_NEXT_OUTLINE, place) for place in self._places), strict=True)
        return sorted({at + len(match) for span in spans if (at := self._outlines.find(match, *span)) >= 0})


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def _longest_ending(text: str, within: str) -> str:
    return next((text[at:] for at in range(len(text)) if text[at:] in within), "")


def _ends_of(part: str, text: str) -> Iterator[int]:
    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        yield start + len(part)
