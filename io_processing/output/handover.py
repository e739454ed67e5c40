"""What the end of the prompt has already written of the reply."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile

from io_processing.formats import ThinkTags
from io_processing.output.binding import OutputFormat
from io_processing.symbols.lexer import Lexer
from io_processing.syntaxes.channels import Channels

_ROLE_LINE = re.compile(r"\W*(?:(?:assistant|model)\W*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Handover:
    """`symbols` is markup to read before the reply. `mid_text` says that the prompt wrote words after that markup."""

    symbols: Sequence[str] = ()
    mid_text: bool = False


def read_handover(format: OutputFormat, prompt: Sequence[int], *, prefill: bool = False) -> Handover:
    if channels := format.channels:
        return _in_message(channels, _last_turn(format, prompt, channels.header_tags))
    if think := format.think_tags:
        turn = _last_turn(format, prompt, think.tags)
        holds_token = len(format.vocabulary.split(think.open)) > 1
        return _in_reasoning(think, turn, spelled=not holds_token, prefill=prefill)
    return Handover()


def _last_turn(format: OutputFormat, prompt: Sequence[int], inner_tags: Collection[str]) -> list[str]:
    """The symbols after the last special token, which only a template can write, other than in `inner_tags`."""
    tags = {tag: format.tags[tag] for tag in inner_tags}
    vocabulary, special = format.vocabulary, format.vocabulary.special
    inner = {vocabulary.control_tokens[text] for tag in tags for text in vocabulary.split(tag)[1::2]}
    borders = {*format.end_tokens, *format.tags.values()} if format.channels else format.end_tokens
    turn = takewhile(lambda token: token in inner or not (token in special or token in borders), reversed(prompt))
    lexer = Lexer(vocabulary, tags, ())
    return [symbol for token in reversed(list(turn)) for symbol in lexer.feed(token)] + lexer.finish()


def _in_message(channels: Channels, turn: list[str]) -> Handover:
    if channels.message in turn:
        body = turn.index(channels.message) + 1
        return Handover([channels.start, *turn[:body]], mid_text=body < len(turn))
    return Handover([channels.start, *turn] if channels.channel in turn else ())


def _in_reasoning(think: ThinkTags, turn: list[str], *, spelled: bool, prefill: bool) -> Handover:
    places = [place for place, symbol in enumerate(turn) if symbol in think.tags]
    if not places:
        return Handover()
    tag, rest = turn[places[-1]], turn[places[-1] + 1 :]
    has_words = "".join(rest).strip() not in ("", think.label)
    if tag == think.close:
        return Handover(() if has_words else [tag])
    if spelled:
        # A client can spell a tag too. The template's own opens the assistant's turn, or else ends the prompt.
        if _ROLE_LINE.fullmatch("".join(turn[: places[0]])):
            if any(turn[place] == think.close for place in places):
                return Handover()
        elif has_words or prefill:
            return Handover()
    return Handover([tag], mid_text=True) if has_words else Handover([tag, *rest])
