"""Turns what has been read into events. Whitespace policy, and the fate of a call inside reasoning, are here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter

from io_processing.conversation import Content, Event, Reasoning, ToolCall


@dataclass
class Counts:
    """Calls that were sent, those among them that needed repair, and calls that came back as content."""

    parsed: int = 0
    repaired: int = 0
    broken: int = 0


@dataclass(frozen=True)
class Passage:
    """A stretch of the reply: prose, a call, or the markup between and after calls."""

    source: str
    call: ToolCall | None = None
    is_markup: bool = False
    repaired: bool = False


class Transcript:
    def __init__(self, new_call_id: Callable[[], str], *, expects_calls: bool) -> None:
        self.thinking = False
        self.counts = Counts()
        self._new_call_id = new_call_id
        self._reasoning = _Field(Reasoning, holds_blanks=True)
        self._content = _Field(Content, holds_blanks=expects_calls)
        self._drafts: list[Passage] = []  # all that follows a call inside reasoning
        self._sent: list[tuple[_Field | ToolCall, str]] = []

    def add(self, passage: Passage) -> None:
        if self.thinking and (self._drafts or passage.call or passage.is_markup):
            self._drafts.append(passage)
        else:
            self._send(passage)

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
        if not self.counts.parsed:
            self._sent.append((self._field, self._field.flush()))

    def take_events(self) -> list[Event]:
        """The events since the last time, with neighbouring texts of one kind joined."""
        sent, self._sent = self._sent, []
        events: list[Event] = []
        for target, run in groupby(sent, key=itemgetter(0)):
            text = "".join(text for _, text in run)
            if isinstance(target, ToolCall):
                events.append(target)
            elif text:
                events.append(target.event(text))
        return events

    @property
    def _field(self) -> "_Field":
        return self._reasoning if self.thinking else self._content

    def _send(self, passage: Passage) -> None:
        if passage.call:
            self._sent.append((replace(passage.call, id=self._new_call_id()), ""))
            self.counts.parsed += 1
            self.counts.repaired += passage.repaired
        if passage.call or passage.is_markup:
            self.trim()
        else:
            self._sent.append((self._field, self._field.write(passage.source)))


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
