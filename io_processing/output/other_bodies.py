"""Between a call's tags, the body of another syntax: JSON envelopes, a name with its arguments, or XML parameters."""

from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.formats import FAMILIES
from io_processing.symbols.cursor import END, Cursor, Reading
from io_processing.symbols.lexer import is_blank, symbols_of
from io_processing.syntaxes import Channels, GemmaObject, XmlParameters, literals, slips
from io_processing.syntaxes.base import Attempt, BrokenCall, Syntax
from io_processing.syntaxes.json_envelope import calls_in
from io_processing.syntaxes.parameter_types import ParameterTypes

_LANGUAGES = ("json", "python", "xml")
_BODIES = [it.syntax.body if isinstance(it.syntax, Channels) else it.syntax for it in FAMILIES.values()]
_XML_BY_FIRST_TAG = {
    tag: body
    for body in _BODIES
    if isinstance(body, XmlParameters)
    for tag in ((body.key_start,) if body.name_label == "{}" else (body.call_start, body.start))
    if tag
}


@dataclass(frozen=True)
class Frame:
    """The family's own tags around a body."""

    openers: tuple[str, ...] = ()
    inner_tags: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()  # with none, the first body is the only one, and prose may follow it
    quote: str = ""

    @classmethod
    def of(cls, syntax: Syntax, *, in_array: bool = False) -> "Frame":
        ends = () if in_array else tuple(filter(None, (syntax.call_end, syntax.end)))
        return cls(syntax.openers, syntax.inner_tags, ends, syntax.quote if isinstance(syntax, GemmaObject) else "")


class OtherBodies:
    """Reads all that the frame holds as calls, or raises BrokenCall."""

    def __init__(self, cursor: Cursor, frame: Frame, attempt: Attempt) -> None:
        self._cursor = cursor
        self._frame = frame
        self._attempt = attempt
        self._ends = {*frame.ends, *attempt.boundaries}
        self._stops = {END, *frame.openers, *self._ends}

    def read(self) -> Reading[list[ToolCall]]:
        cursor = self._cursor
        fenced = yield from slips.accept_fence(cursor, _LANGUAGES)
        calls = yield from self._row()
        while self._frame.ends and (yield from cursor.upcoming()) not in {"`", *self._stops}:
            yield from cursor.accept(",", ";")
            calls += yield from self._row()
        if fenced:
            yield from slips.accept_fence(cursor)
        if self._frame.ends and (yield from cursor.upcoming()) not in self._stops:
            raise BrokenCall  # What is left may be more arguments.
        return calls

    def _row(self) -> Reading[list[ToolCall]]:
        """One body, or an array of them."""
        if not (yield from self._cursor.accept("[")):
            return (yield from self._body())
        calls = yield from self._body()
        while (yield from self._cursor.accept(",")) and (yield from self._cursor.upcoming()) != "]":
            calls += yield from self._body()
        if not (yield from self._cursor.accept("]")):
            raise BrokenCall
        return calls

    def _body(self) -> Reading[list[ToolCall]]:
        cursor = self._cursor
        yield from cursor.take_while(is_blank)
        if (yield from cursor.peek()) == "{":
            return calls_in((yield from literals.read_json(cursor, self._attempt)), self._attempt)
        if not (yield from cursor.take_exactly("call:")):
            yield from cursor.take_exactly(":")
        start = cursor.position
        # Only a listed name tells a call from prose.
        name = yield from slips.take_word(cursor, self._attempt.tools)
        if name and (call := (yield from self._call_of(name))):
            return [call]
        if not name:
            cursor.position = start
        yield from cursor.take_while(is_blank)
        if (yield from cursor.peek()) != "<" or not (tag := (yield from slips.take_word(cursor, _XML_BY_FIRST_TAG))):
            raise BrokenCall
        return (yield from self._xml(_XML_BY_FIRST_TAG[tag], start))

    def _call_of(self, name: str) -> Reading[ToolCall | None]:
        """Arguments in braces or round brackets, with `:` or `=` after each key."""
        cursor, attempt = self._cursor, self._attempt
        yield from slips.skip_tags(cursor, *self._frame.inner_tags)
        upcoming = yield from cursor.upcoming()
        if upcoming in ("{", "("):
            lexicon = literals.Lexicon(python_escapes=upcoming == "(", bare_keys=True, quote_tag=self._frame.quote)
            tokens = yield from literals.scan(cursor, lexicon)
            return slips.call_with(name, literals.parse_keywords(tokens, lexicon, signs=":="), attempt)
        if upcoming in self._frame.ends and not ParameterTypes.of(name, attempt).names:
            return slips.call_with(name, None, attempt)
        return None

    def _xml(self, syntax: XmlParameters, start: int) -> Reading[list[ToolCall]]:
        """The lexer knows only the family's own tags, so the text is gathered and then split again."""
        cursor = self._cursor
        stops = self._stops if syntax.name_label == "{}" else self._stops - {syntax.call_end}
        yield from cursor.take_while(lambda symbol: symbol not in stops)
        body = Cursor(symbols_of(cursor.text_since(start).rstrip(), syntax.tags))
        body.close(cut=not cursor.at_stop and (yield from cursor.peek()) not in self._ends)
        calls = []
        while (yield from body.peek()):
            yield from body.accept(syntax.start)
            calls.append((yield from syntax.read_call(body, self._attempt)))
            yield from body.accept(syntax.end)
        return calls
