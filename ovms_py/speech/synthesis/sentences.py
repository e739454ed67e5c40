"""From a text, as a person or a chat model writes it, to the phrases that are spoken one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import regex

from ovms_py.speech.synthesis.normalization import normalized

CLAUSE_PAUSE, SENTENCE_PAUSE, PARAGRAPH_PAUSE = 0.1, 0.3, 0.55  # seconds

_LONG, _LONGEST = 120, 200  # characters of a phrase, with and without a mark to end it at; memory grows with them
_LONGEST_WORD = 40
_FIRST, _SHORTEST_CLAUSE = 50, 12  # characters
_GROWTH = 2  # a phrase that is at most so many times all before it is ready by the time that they have been heard

# Markdown. Other marks, such as those of emphasis, are silent anyway, so nothing that is text can be lost.
_FENCE_OR_RULE = regex.compile(r"\s*+(?:(?:```|~~~)[`~]*+[\w+#-]*+|[-=*_|:\s]*+)\s*+")
_LINE_START = regex.compile(r"\s*+(?:>\s*+)*+(?:#{1,6}\s++|[-*+•]\s++(?:\[[ xX]\]\s)?)?")
_LINK = regex.compile(r"!?\[([^\[\]]*+)\]\((?:https?://|mailto:|[#./])(?:[^\s()]|\([^\s()]*+\))*+\)")
_TAG = regex.compile(r"</?(?:br|b|i|u|p|em|strong|code|sub|sup) ?/?>")
_EMPHASIS = regex.compile(r"(?<![\d*] ?)\*++|\*++(?! ?\d)|\*\*++|`++|~~")

_ABBREVIATIONS = (
    "Mr|Mrs|Ms|Dr|Dra|Prof|St|Mt|Sr|Sra|Srta|Mme|Mlle|Sig|Dott|Gen|Sen|Rev|Capt|Lt|Sgt|vs|cf|approx|Fig|Vol|Av"
)
_BEFORE_A_NUMBER = "No|pp?|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec"
_NOT_AN_END = (
    rf"(?<=\b(?:{_ABBREVIATIONS}|e\.g|i\.e|(?<![°\d] ?)\p{{Lu}})|^\d{{1,3}})\.|(?<=\b(?:{_BEFORE_A_NUMBER}))\. \d"
)
_CLOSING = r"[\p{Pe}\p{Pf}\"'_]*+"
_SENTENCE_END = regex.compile(
    rf"(?!{_NOT_AN_END})(?<![.!?…])[.!?…]++{_CLOSING}\s++(?!\p{{Ll}})\K"
    rf"|[。।\N{{FULLWIDTH EXCLAMATION MARK}}\N{{FULLWIDTH QUESTION MARK}}]++{_CLOSING}\K"
)
_CLAUSE_END = regex.compile(r"[.,;:!?] ")
_CONJUNCTION = regex.compile(r" (?=(?:and|but|or|because|which|that|when|while|so) )")


@dataclass(frozen=True)
class Phrase:
    text: str  # normalized
    pause: float  # seconds of silence after it


def phrases(text: str, language: str) -> list[Phrase]:
    """A phrase is a sentence, or a part of a long one. The first are short, so that the sound begins soon."""
    found: list[Phrase] = []
    spoken = 0
    for paragraph in filter(None, _paragraphs(text)):
        for sentence in _SENTENCE_END.split(paragraph):
            words = regex.sub(rf"\S{{{_LONGEST_WORD}}}(?=\w)", r"\g<0> ", normalized(sentence, language))
            if words and words[-1] not in ".:!?":  # a heading, say; without a mark the voice does not come down
                words = words.rstrip(",;") + "."
            start = 0
            while start < len(words):
                end = _end_of_phrase(words, start, max(_FIRST, _GROWTH * spoken))
                found.append(Phrase(words[start:end].strip(), CLAUSE_PAUSE if end < len(words) else SENTENCE_PAUSE))
                spoken, start = spoken + end - start, end
        if found:
            found[-1] = replace(found[-1], pause=PARAGRAPH_PAUSE)
    # A client that sends a sentence at a time plays the next reply right after this one.
    return [*found[:-1], replace(found[-1], pause=SENTENCE_PAUSE)] if found else []


def _paragraphs(text: str) -> Iterator[str]:
    """Each line is one, such as an item of a list, unless it is prose that was wrapped."""
    lines: list[str] = []
    for line in text.splitlines():
        start = _LINE_START.match(line)
        assert start
        is_wrapped = line.lstrip("> \t")[:1].islower() or (lines and len(lines[-1]) > 60 and line[:1].isalpha())
        if not is_wrapped or (lines and lines[-1].endswith((".", "!", "?", ":"))):
            yield " ".join(lines)
            lines = []
        if not _FENCE_OR_RULE.fullmatch(line):
            lines.append(_EMPHASIS.sub("", _TAG.sub(" ", _LINK.sub(r"\1", line[start.end() :]))).strip())
    yield " ".join(lines)


def _end_of_phrase(words: str, start: int, wanted: int) -> int:
    """Only punctuation ends a phrase early, as the voice comes down at any end."""
    wanted, left = min(wanted, _LONG), len(words) - start
    if left <= wanted:
        return len(words)
    first, last = start + _SHORTEST_CLAUSE, min(start + _LONGEST, len(words) - _SHORTEST_CLAUSE)
    ends: list[int] = [mark.end() for mark in _CLAUSE_END.finditer(words, first, last)]
    if ends:
        return max((end for end in ends if end - start <= wanted), default=ends[0])
    if left <= _LONGEST:
        return len(words)
    joints = [joint.end() for joint in _CONJUNCTION.finditer(words, first, last)]
    return joints[-1] if joints else max(words.rfind(" ", first, last) + 1, first)
