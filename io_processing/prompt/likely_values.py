"""Draft tokens for a call's values: the names, numbers and quotations of the conversation, and its tools' enums."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice

from io_processing.conversation import SYSTEM_ROLES, Conversation, Tool
from io_processing.vocabulary import Vocabulary, well_formed

_RECENT_TURNS, _MOST_CHOICES = 32, 256
_RECENT, _LONGEST = 4000, 80  # characters, of the conversation and of a value
_WORD = r"\w+(?:[-+./:@]\w+)*"
_QUOTATION = rf"""(?<=")\w[^"\n]{{0,{_LONGEST}}}(?="(?!\w))|(?<=\W')\w[^'\n]{{0,{_LONGEST}}}(?='(?!\w))"""
_NAME = rf"(?=[A-Z]){_WORD}(?: (?=[A-Z]){_WORD}){{0,7}}"
_AMOUNT = r"\d{1,3}(?:,\d{3})+\b"  # a call writes it without the commas
_QUANTITY = re.compile(r"([\d.]+)[^\W\d]\S*")  # with its unit, which a call may leave out
_PHRASE = re.compile(rf"({_AMOUNT})|{_QUOTATION}|{_NAME}|{_WORD}")


def likely_values(conversation: Conversation, vocabulary: Vocabulary) -> list[list[int]]:
    """Tokenized as after a quotation mark. In the prompt most follow a space, and so have other tokens."""
    if not conversation.tools:
        return []
    choices = islice(_choices(conversation.tools), _MOST_CHOICES)
    phrases = dict.fromkeys(chain(_phrases(_recent_text(conversation)), choices))
    lines = "".join(f"\n{phrase}" for phrase in phrases if len(phrase) <= _LONGEST)
    runs = groupby(vocabulary.encode_parts([well_formed(lines)]), lambda token: b"\n" in vocabulary.piece(token))
    return [list(run) for is_break, run in runs if not is_break]


def _recent_text(conversation: Conversation) -> str:
    turns = (turn for turn in conversation.messages[-_RECENT_TURNS:] if turn.role not in SYSTEM_ROLES)
    texts = (text for turn in turns for text in (turn.content, *(call.arguments for call in turn.tool_calls)))
    return "\n".join(text[-_RECENT:] for text in texts)[-_RECENT:]


def _phrases(text: str) -> Iterator[str]:
    for found in _PHRASE.finditer(text):
        phrase = found[0].replace(",", "") if found[1] else found[0]
        yield phrase
        if quantity := _QUANTITY.fullmatch(phrase):
            yield quantity[1]
        if " " in phrase:  # a name may have taken the first word of its sentence along
            yield from _phrases(phrase.partition(" ")[2])


def _choices(tools: Sequence[Tool]) -> Iterator[str]:
    for tool in tools:
        properties = tool.parameters.get("properties")
        for schema in properties.values() if isinstance(properties, dict) else ():
            match schema:
                case {"enum": list(choices)} | {"items": {"enum": list(choices)}}:
                    yield from (choice for choice in choices if isinstance(choice, str))
