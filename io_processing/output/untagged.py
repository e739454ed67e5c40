"""An answer that is wholly JSON envelopes for listed tools, bare or in one code fence.

The answer is held while this reads it, so it gives up at the first character that no such envelope could have there.
"""

import json
from collections.abc import Collection

from io_processing.conversation import ToolCall
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.symbols.lexer import is_blank
from io_processing.syntaxes import literals, slips
from io_processing.syntaxes.base import ARGUMENT_KEYS, LOOSE_ARGUMENT_KEYS, Attempt, BrokenCall
from io_processing.syntaxes.json_envelope import calls_in

_LANGUAGES = ("json", "JSON", "tool_call", "tool_code")
_CALL_KEYS = frozenset(("name", *ARGUMENT_KEYS, *LOOSE_ARGUMENT_KEYS))
_ITEM_KEYS = _CALL_KEYS | {"id", "type", "function"}
_OUTER_KEYS = _ITEM_KEYS | {"tool_calls"}


def read_untagged(cursor: Cursor, attempt: Attempt, ends: Collection[str]) -> Reading[list[ToolCall]]:
    """The turn has to end after the envelopes, or else one of `ends`, the tags that close a call, has to follow."""
    fenced = yield from slips.accept_fence(cursor, _LANGUAGES)
    calls = yield from _calls(cursor, attempt)
    while (yield from cursor.accept(",", ";")) or (yield from cursor.upcoming()) == "{":
        calls += yield from _calls(cursor, attempt)
    if fenced:
        yield from slips.accept_fence(cursor)
    if not (yield from cursor.accept(*ends)):
        yield from cursor.accept(*attempt.boundaries)
        yield from cursor.take_while(is_blank)
        if not cursor.at_stop:
            raise BrokenCall
    return calls


def _calls(cursor: Cursor, attempt: Attempt) -> Reading[list[ToolCall]]:
    start = cursor.position
    if (yield from cursor.upcoming()) == "[":
        yield from _skip_array(cursor, attempt)
    else:
        yield from _skip_envelope(cursor, attempt, _OUTER_KEYS)
    cursor.position = start
    return calls_in((yield from literals.read_json(cursor, attempt)), attempt)


def _skip_array(cursor: Cursor, attempt: Attempt) -> Reading[None]:
    yield from _expect(cursor, "[")
    yield from _skip_envelope(cursor, attempt, _ITEM_KEYS)
    while (yield from cursor.accept(",")) and (yield from cursor.upcoming()) != "]":
        yield from _skip_envelope(cursor, attempt, _ITEM_KEYS)
    yield from _expect(cursor, "]")


def _skip_envelope(cursor: Cursor, attempt: Attempt, keys: Collection[str]) -> Reading[None]:
    yield from _expect(cursor, "{")
    seen = {(yield from _skip_member(cursor, attempt, keys))}
    while (yield from cursor.accept(",")) and (yield from cursor.upcoming()) != "}":
        seen.add((yield from _skip_member(cursor, attempt, keys)))
    yield from _expect(cursor, "}")
    if seen <= {"name", "id", "type"}:  # With no arguments, it only speaks of the tool.
        raise BrokenCall


def _skip_member(cursor: Cursor, attempt: Attempt, keys: Collection[str]) -> Reading[str]:
    key = yield from _quoted(cursor, keys)
    yield from _expect(cursor, ":")
    if key == "name":
        yield from _quoted(cursor, {*attempt.tools, *(json.dumps(name)[1:-1] for name in attempt.tools)})
    elif key == "type":
        yield from _quoted(cursor, ("function", "tool_use"))
    elif key == "function":
        yield from _skip_envelope(cursor, attempt, _CALL_KEYS)
    elif key == "tool_calls":
        yield from _skip_array(cursor, attempt)
    elif (yield from cursor.upcoming()) in ("[", "{" if key == "id" else "["):
        raise BrokenCall
    else:
        yield from literals.scan(cursor)
    return key


def _quoted(cursor: Cursor, words: Collection[str]) -> Reading[str]:
    quote = yield from _expect(cursor, '"', "'")
    if not (word := (yield from slips.take_word(cursor, words))) or not (yield from cursor.take_exactly(quote)):
        raise BrokenCall
    return word


def _expect(cursor: Cursor, *choices: str) -> Reading[str]:
    if not (symbol := (yield from cursor.accept(*choices))):
        raise BrokenCall
    return symbol
