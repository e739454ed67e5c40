"""`<|channel|>commentary to=functions.get_weather<|message|>{"city": "Oslo"}<|call|>`

The reply is a row of messages, and the header of each says whether its body is reasoning, content or a call.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.ebnf.rules import Row, Rules, literal
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.symbols.lexer import is_blank
from io_processing.syntaxes import slips
from io_processing.syntaxes.base import Attempt, Syntax, checked_name

_RECIPIENT = re.compile(r"(?<!\w)to=([^\s<]+)")
_PEOPLE = ("user", "assistant")
_CHANNELS = ("analysis", "commentary", "final")  # models write them as recipients too; the first is for reasoning
_CONTENT_TYPE = "json"


@dataclass(frozen=True)
class Header:
    tool: str = ""
    is_reasoning: bool = False
    may_call: bool = False  # the recipient is neither a person nor a tool, so a block of calls in the body counts


@dataclass(frozen=True, kw_only=True)
class Channels:
    """A message is `start assistant HEADER message BODY end`. The prompt has written the first `start assistant`.

    The three headers are given as the model writes them, with {} in place of a tool's name.
    """

    start: str
    message: str
    end: str  # closes a message, and must not stop generation
    turn_ends: tuple[str, ...]  # close the last message
    channel: str = ""
    constrain: str = ""
    reasoning_header: str
    content_header: str
    call_header: str
    tool_prefix: str = ""
    body: Syntax | None = None  # None: the recipient is the tool, and the body is its JSON arguments

    @property
    def ends(self) -> tuple[str, ...]:
        return self.end, *self.turn_ends

    @property
    def header_tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.channel, self.constrain, self.message)))

    @property
    def boundaries(self) -> frozenset[str]:
        """A new header ends a body too, since models leave out end tags."""
        return frozenset(filter(None, (self.start, self.channel, *self.ends)))

    @property
    def tags(self) -> tuple[str, ...]:
        return self.start, *self.header_tags, *self.ends, *(self.body.tags if self.body else ())

    def read_header(self, cursor: Cursor, tools: Collection[str] = ()) -> Reading[Header | None]:
        """Read up to the body. Gives None if there is no header, and then whatever was read is content."""
        start = cursor.position
        yield from cursor.take_while(is_blank)
        opened = yield from cursor.accept(self.start)
        if not (opened or (yield from cursor.peek()) in self.header_tags or (yield from cursor.sees("to="))):
            if (yield from cursor.peek()) in self.ends:
                return Header()
            cursor.position = start
            return None
        stops = {self.start, self.message, *self.ends}
        text = yield from cursor.take_while(lambda symbol: symbol not in stops)
        header = self._route(text, tools)
        if (yield from cursor.take_exactly([self.message])):
            return header
        # A header that breaks off is dropped, unless it holds more than a header's own words.
        return header if not header.tool and self._is_only_header(text) else None

    def read_call(self, cursor: Cursor, header: Header, attempt: Attempt) -> Reading[ToolCall]:
        name = checked_name(header.tool, attempt)
        return (yield from slips.read_json_arguments(cursor, name, attempt))

    def sees_header(self, cursor: Cursor) -> Reading[bool]:
        """In the middle of a body: whether a recipient and a header's tag are next, which begin a new message."""
        start = cursor.position
        if cursor.text_since(start - 1).isalnum() or not (yield from cursor.take_exactly("to=")):
            return False
        recipient = yield from cursor.take_while(lambda symbol: len(symbol) == 1 and symbol not in " \n=")
        yield from cursor.take_exactly(" ")
        yield from cursor.take_exactly(_CONTENT_TYPE)
        seen = bool(recipient) and (yield from cursor.peek()) in self.header_tags
        cursor.position = start
        return seen

    def write(self, calls: Sequence[ToolCall]) -> str:
        """The calls as a model writes them, a message each, from the first header to the last body."""
        bodies = [(call.name, self.body.write([call]) if self.body else call.arguments) for call in calls]
        messages = (self.call_header.format(name) + self.message + body for name, body in bodies)
        return f"{self.end}{self.start}assistant".join(messages)

    def call_header_rule(self, rules: Rules, name: str) -> Row:
        """Up to the body. The recipient may stand on either side of the channel, and the content type is optional."""
        before, _, content_type = self.call_header.partition("{}")
        channel, to, prefix = before.partition(" to=")
        route = rules.one_of([before + name, to + prefix + name + channel])
        content_types = content_type, content_type.replace(self.constrain, ""), ""
        return route + rules.one_of(content_types) + literal(self.message)

    def content_header_rule(self, rules: Rules) -> Row:
        """Up to the body. A call's header without its recipient opens content too."""
        return rules.one_of([self.content_header, self.call_header.partition(" to=")[0]]) + literal(self.message)

    def _route(self, text: str, tools: Collection[str]) -> Header:
        recipient = found[1] if (found := _RECIPIENT.search(text)) else ""
        if recipient and f"to={recipient}" == self.reasoning_header.strip():
            return Header(is_reasoning=True)
        if recipient in _CHANNELS and recipient not in tools:
            return Header(is_reasoning=recipient == _CHANNELS[0], may_call=True)
        if recipient and recipient not in _PEOPLE:
            name = recipient.removeprefix(self.tool_prefix) or recipient
            # The header's next word may be glued to the name.
            readings = (name.removesuffix(word) for word in ("", _CONTENT_TYPE, *_CHANNELS))
            return Header(tool=next((reading for reading in readings if reading in tools), name))
        return Header(is_reasoning=bool(self.channel) and self.reasoning_header in "".join(text.split()))

    def _is_only_header(self, text: str) -> bool:
        words = "".join(text.split()).removeprefix("assistant")
        headers = ("assistant", self.reasoning_header, self.content_header, self.call_header)
        return any("".join(header.split()).startswith(words) for header in headers)
