"""What was said in a recording, and when. Times are in seconds from its start."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import regex

from ovms_py.speech.transcription.languages import NAMES

_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}\W*$")
_CLAUSE_END = regex.compile(r"\p{Terminal_Punctuation}\W*$")
_ABBREVIATION = regex.compile(r"\s*\p{Lu}\p{Ll}{0,2}\.")  # such as "Mr."
_CLOSING = regex.compile(r"[[\p{P}\p{M}]--[\p{Ps}\p{Pi}]]+", regex.V1)
_LONG_PAUSE = 1.0
_LONGEST_SEGMENT = 8.0  # about two lines of subtitles


@dataclass(frozen=True)
class Word:
    written: str  # with its punctuation, and the space before it
    start: float
    end: float
    tokens: Sequence[int] = ()

    @property
    def text(self) -> str:
        return self.written.strip()


@dataclass(frozen=True)
class Segment:
    """A sentence, or a part of a long one."""

    words: Sequence[Word]
    temperature: float = 0.0
    no_speech_prob: float = 0.0  # the voice detector's, not Whisper's

    @property
    def text(self) -> str:
        return "".join(word.written for word in self.words)

    @property
    def start(self) -> float:
        return self.words[0].start

    @property
    def end(self) -> float:
        return self.words[-1].end

    @property
    def tokens(self) -> list[int]:
        return [token for word in self.words for token in word.tokens]

    @property
    def compression_ratio(self) -> float:
        return len(text := self.text.encode()) / len(zlib.compress(text))


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str  # its code; empty if none was given and nothing was said
    duration: float
    segments: Sequence[Segment] = ()  # if timestamps were asked for
    tokens: int = 0

    @property
    def words(self) -> list[Word]:
        return [word for segment in self.segments for word in segment.words if word.text]

    @property
    def language_name(self) -> str:
        return NAMES.get(self.language, self.language)


def phrases(written: Iterable[Word]) -> Iterator[Sequence[Word]]:
    """The words of each segment."""
    words: list[Word] = []
    for word in written:
        if words and _CLOSING.fullmatch(word.written):  # the engine joins only ASCII's marks to their word
            last = words.pop()
            word = Word(last.written + word.written, last.start, last.end, [*last.tokens, *word.tokens])
        words.append(word)
    cuts = [at for at in range(1, len(words)) if _ends_segment(words[at - 1], words[at])]
    for start, end in itertools.pairwise([0, *cuts, len(words)] if words else []):
        yield from _short_enough(words[start:end])


def _ends_segment(word: Word, following: Word) -> bool:
    is_inside = word.written.endswith(".") and not following.written.startswith(" ")  # as in "3.14"
    ends_sentence = _SENTENCE_END.search(word.written) and not (is_inside or _ABBREVIATION.fullmatch(word.written))
    return bool(ends_sentence) or following.start - word.end >= _LONG_PAUSE


def _short_enough(words: Sequence[Word]) -> list[Sequence[Word]]:
    """Cuts at punctuation or a pause, and near the middle."""
    start, end = words[0].start, words[-1].end
    if end - start <= _LONGEST_SEGMENT or len(words) == 1:
        return [words]

    def merit(at: int) -> float:
        before, after = words[at - 1], words[at]
        imbalance = abs(2 * after.start - start - end) / (end - start)
        return after.start - before.end + 0.5 * bool(_CLAUSE_END.search(before.written)) - imbalance

    cut = max(range(1, len(words)), key=merit)
    return _short_enough(words[:cut]) + _short_enough(words[cut:])
