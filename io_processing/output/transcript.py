"""Turns what has been read into events. Whitespace policy, and the fate of a call inside reasoning, are here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

from io_processing.conversation import Content, Event, Reasoning, ToolCall
from io_processing.output.pieces import ArgumentsPiece, CallAbandoned, CallProgress, CallStart, OpenCall

_Text = Reasoning | Content | ArgumentsPiece


@dataclass
class Counts:
    """Calls that were sent, those among them that needed repair, and calls that came back as content."""

    parsed: int = 0
    repaired: int = 0
    broken: int = 0


@dataclass(frozen=True)
class Passage:
    """A span of the reply: prose, a call, or the markup between and after calls."""

    source: str
    call: ToolCall | None = None
    is_markup: bool = False
    repaired: bool = False


class Transcript:
    def __init__(
        self, new_call_id: Callable[[], str], withheld: frozenset[str], *, expects_calls: bool, in_pieces: bool
    ) -> None:
        self.thinking = False
        self.withheld = withheld  # the names of tools that must not be called
        self.in_pieces = in_pieces
        self.counts = Counts()
        self._new_call_id = new_call_id
        self._reasoning = _Field(Reasoning, holds_blanks=True)
        self._content = _Field(Content, holds_blanks=expects_calls)
        self._drafts: list[Passage] = []  # all that follows a call inside reasoning
        self._open: OpenCall | None = None
        self._sent: list[Event | CallProgress] = []

    def add(self, passage: Passage) -> None:
        if self.thinking and (self._drafts or passage.call or passage.is_markup):
            self._drafts.append(passage)
        else:
            self._send(passage)

    def start_call(self, name: str) -> bool:
        """A call inside reasoning is not streamed, as it may never be made. Nor is one that is being read again."""
        if self.thinking or self._open or name in self.withheld:
            return False
        self._start(name)
        return True

    def write_arguments(self, text: str, ending: str) -> None:
        assert self._open
        self._open.extend(text, ending)
        self._sent.append(ArgumentsPiece(text))

    @property
    def has_answered(self) -> bool:
        return self._content.begun or bool(self.counts.parsed)

    def settle_drafts(self, *, as_calls: bool) -> None:
        drafts, self._drafts = self._drafts, []
        for draft in drafts:
            self._send(draft if as_calls else Passage(draft.source))

    def trim(self) -> None:
        """A tag stands here, so whitespace before the first word of the current field is only layout."""
        self._field.trim()

    def finish(self) -> None:
        self._abandon()
        if not self.counts.parsed:
            self._sent.append(self._field.event(self._field.flush()))

    def take_events(self) -> list[Event | CallProgress]:
        """The events since the last time, with neighbouring texts of one kind joined."""
        sent, self._sent = self._sent, []
        events: list[Event | CallProgress] = []
        for kind, run in groupby(sent, key=type):
            if not issubclass(kind, _Text):
                events += run
            elif text := "".join(event.text for event in run if isinstance(event, _Text)):
                events.append(kind(text))
        return events

    @property
    def _field(self) -> "_Field":
        return self._reasoning if self.thinking else self._content

    def _send(self, passage: Passage) -> None:
        if passage.call:
            self._sent.append(replace(passage.call, id=self._last_piece(passage.call)))
            self.counts.parsed += 1
            self.counts.repaired += passage.repaired
        self._abandon()
        if passage.call or passage.is_markup:
            self.trim()
        else:
            self._sent.append(self._field.event(self._field.write(passage.source)))

    def _start(self, name: str) -> OpenCall:
        self._open = OpenCall(name, self._new_call_id())
        self._sent.append(CallStart(name, self._open.id))
        return self._open

    def _last_piece(self, call: ToolCall) -> str:
        """Send what is left of `call` in pieces, if anything. Gives its id."""
        if not self.in_pieces:
            return self._new_call_id()
        if not (opened := self._open) or (rest := opened.rest_of(call)) is None:
            self._abandon()
            opened, rest = self._start(call.name), call.arguments
        self._sent.append(ArgumentsPiece(rest))
        self._open = None
        return opened.id

    def _abandon(self) -> None:
        if self._open:
            self._sent += ArgumentsPiece(self._open.spoiler()), CallAbandoned()
            self._open = None


class _Field:
    """Reasoning or content. Trailing whitespace can be held until more text shows that it belongs."""

    def __init__(self, event: type[Reasoning | Content], *, holds_blanks: bool) -> None:
        self.event = event
        self._holds_blanks = holds_blanks
        self._blanks: list[str] = []
        self.begun = False
        self._trims = False

    def trim(self) -> None:
        self._trims = not self.begun

    def write(self, text: str) -> str:
        """Gives what is ready to be sent."""
        words = text.rstrip() if self._holds_blanks or (self._trims and text.isspace()) else text
        if not words:
            self._blanks.append(text)
            return ""
        ready, self._blanks = "".join(self._blanks) + words, [text[len(words) :]]
        if self._trims:
            ready = _without_layout(ready)
        self.begun, self._trims = True, False
        return ready

    def flush(self) -> str:
        return "" if self._trims else "".join(self._blanks)


def _without_layout(text: str) -> str:
    """Drop leading whitespace, but not the indentation of a first line of its own."""
    words = text.lstrip()
    _, newline, indentation = text.removesuffix(words).rpartition("\n")
    return indentation + words if newline else words
