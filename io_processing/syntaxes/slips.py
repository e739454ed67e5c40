"""Steps that the syntaxes share in mending a slip. Each looks only a short way ahead, which keeps the work linear."""

from collections.abc import Collection

from io_processing.conversation import ToolCall
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.symbols.lexer import is_blank, is_tag
from io_processing.syntaxes import literals
from io_processing.syntaxes.base import ARGUMENT_KEYS, LOOSE_ARGUMENT_KEYS, Attempt, BrokenCall
from io_processing.syntaxes.parameter_types import ParameterTypes
from io_processing.syntaxes.previews.literal import with_arguments_preview

_LONGEST_RUN = 3
_FENCE = "```"


def skip_tags(cursor: Cursor, *tags: str) -> Reading[int]:
    """Skip a short run of these tags, and give its length."""
    length = 0
    while length < _LONGEST_RUN and (yield from cursor.accept(*tags)):
        length += 1
    return length


def take_word(cursor: Cursor, words: Collection[str]) -> Reading[str]:
    """Read as long as the text may become one of `words`. Gives that word, or "" if it has become none."""
    text, candidates = "", list(words)
    while symbol := (yield from cursor.peek()):
        if not (candidates := [word for word in candidates if word.startswith(text + symbol)]):
            break
        text += yield from cursor.take()
    return text if text in words else ""


def accept_fence(cursor: Cursor, languages: Collection[str] = ()) -> Reading[bool]:
    """Take a code fence, which may name one of `languages`. Raises BrokenCall at other text in backticks."""
    if (yield from cursor.upcoming()) != _FENCE[0]:
        return False
    yield from cursor.take_while(is_blank)
    if not (yield from take_word(cursor, [_FENCE + language for language in ("", *languages)])):
        raise BrokenCall
    return True


def sees_arguments(cursor: Cursor, name: str, attempt: Attempt) -> Reading[bool]:
    """Whether a JSON object follows a listed name, where the family would write a tag."""
    return not attempt.own_form_only and name in attempt.tools and (yield from cursor.upcoming()) == "{"


def read_json_arguments(cursor: Cursor, name: str, attempt: Attempt) -> Reading[ToolCall]:
    """A tag in place of the arguments means that there are none, unless they come right after it."""
    if is_tag((yield from cursor.upcoming())):
        declared, start = ParameterTypes.of(name, attempt).names, cursor.position
        if declared or name not in attempt.tools:
            yield from cursor.take_while(is_blank)
            yield from cursor.take()
            if (yield from cursor.upcoming()) == "{":
                arguments = yield from literals.read_object(cursor, attempt)
                if not arguments.keys() <= declared:
                    raise BrokenCall
                attempt.repaired = True
                return call_with(name, arguments, attempt)
        cursor.position = start
    arguments = yield from with_arguments_preview(literals.read_object(cursor, attempt), cursor, attempt, name)
    return call_with(name, arguments, attempt)


def call_with(name: str, value: literals.Value, attempt: Attempt) -> ToolCall:
    """The call, if `value` can be read as this tool's arguments. Raises BrokenCall."""
    arguments, types = literals.as_object(value, attempt), ParameterTypes.of(name, attempt)
    if arguments.get("name") == name and name in attempt.tools:  # a whole envelope, where only its inside belongs
        for key in {*ARGUMENT_KEYS, *LOOSE_ARGUMENT_KEYS} - types.names:
            if arguments.keys() == {"name", key}:
                arguments, attempt.repaired = literals.as_object(arguments[key], attempt), True
    fitted = types.arguments.fitted(arguments)
    attempt.repaired |= fitted != arguments
    return ToolCall(name, literals.to_json(fitted))
