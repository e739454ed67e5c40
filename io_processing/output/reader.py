"""Reads a reply from start to end: messages, reasoning, prose and blocks of calls.

Each symbol is read a bounded number of times. A broken call is given up where it broke and reading goes on from
there, so the work is linear, and a tag that was quoted inside the call is never obeyed.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from io_processing.conversation import Tool, ToolCall
from io_processing.output.binding import OutputFormat
from io_processing.output.transcript import Passage, Transcript
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.syntaxes import literals
from io_processing.syntaxes.base import Attempt, BrokenCall, NoCall, Syntax
from io_processing.syntaxes.channels import Channels, Header


class Reader:
    """With `resumes`, the prompt ended in the middle of the first block of reasoning."""

    def __init__(
        self,
        format: OutputFormat,
        tools: Mapping[str, Tool],
        cursor: Cursor,
        transcript: Transcript,
        *,
        guided: bool,
        resumes: bool,
    ) -> None:
        self._format = format
        self._tools = tools
        self._cursor = cursor
        self._transcript = transcript
        self._resumes = resumes
        self._json_starts = ("{", "[", '"') if guided else ("{", "[")
        self._syntaxes = format.syntaxes if tools else ()
        self._boundaries = format.channels.boundaries if format.channels else frozenset()
        self._think_tags = format.think_tags.tags if format.think_tags else ()
        self._reads_drafts = True

    def read(self) -> Reading[None]:
        if channels := self._format.channels:
            while (yield from self._cursor.peek()):
                yield from self._message(channels)
        else:
            yield from self._answer(self._syntaxes)
        self._transcript.finish()

    # Prose and reasoning

    def _answer(self, syntaxes: Sequence[Syntax]) -> Reading[None]:
        """Read to the end of the reply, or of the message."""
        while (yield from self._think_tag()):
            pass
        openers = _openers(syntaxes)
        # Once the answer has begun, a spelled <think> is the answer's subject. Only its token is still a tag.
        think_tokens = {tag for tag in self._think_tags if self._format.tags[tag] is not None}
        marks = openers | think_tokens | self._boundaries
        if marks and not (yield from self._block([syntax for syntax in syntaxes if syntax.bare], bare=True)):
            yield from self._json_answer()
        while (mark := (yield from self._prose(marks))) and mark not in self._boundaries:
            if mark in openers:
                yield from self._tagged_block(syntaxes)
            else:
                yield from self._think_tag()

    def _prose(self, marks: Collection[str]) -> Reading[str]:
        """Pass text on as it arrives. Gives the mark that it stopped before, or END."""
        while (symbol := (yield from self._cursor.peek())) and symbol not in marks:
            self._cursor.skip_arrived(lambda symbol: symbol not in marks)
            self._pass_on()
        return symbol

    def _json_answer(self) -> Reading[None]:
        """Stream an answer that is JSON, since the tags inside its strings are text."""
        if (yield from self._cursor.upcoming()) in self._json_starts:
            with suppress(BrokenCall):
                for _ in literals.scan(self._cursor):
                    self._pass_on()
                    yield
            self._pass_on()

    def _think_tag(self) -> Reading[bool]:
        """Read a block of reasoning if one is next, or drop a closing tag that closes nothing."""
        think = self._format.think_tags
        if not think or not (tag := (yield from self._cursor.accept(*think.tags))):
            return False
        if tag == think.open:
            self._transcript.thinking = True
            if not self._resumes:
                yield from self._cursor.take_exactly(think.label)
                yield from self._cursor.accept(think.open)  # the prompt opened the block, and so did the model
                self._transcript.trim()
            self._resumes = False
            self._cursor.release()
            if not (yield from self._thoughts(think.close)):
                return False
        self._cursor.release()
        self._transcript.thinking = False
        self._transcript.trim()
        return True

    def _thoughts(self, close: str) -> Reading[bool]:
        """Gives whether the block was closed."""
        openers = _openers(self._syntaxes if self._reads_drafts else ())
        while (yield from self._prose({close, *openers, *self._boundaries})) in openers:
            yield from self._tagged_block(self._syntaxes)
        closed = yield from self._cursor.take_exactly([close])
        self._transcript.settle_drafts(as_calls=not closed and self._cursor.at_stop)
        return closed

    # Calls

    def _tagged_block(self, syntaxes: Sequence[Syntax]) -> Reading[None]:
        if not (yield from self._block(syntaxes)):
            opener = yield from self._cursor.take()
            self._give_up(counted=not opener.isalpha())

    def _block(self, syntaxes: Sequence[Syntax], *, bare: bool = False) -> Reading[bool]:
        """Read a block of calls. If none starts here, read nothing and give False."""
        start = self._cursor.position
        for syntax in syntaxes:
            with suppress(NoCall):
                yield from self._calls(syntax, bare=bare)
                return True
            self._cursor.position = start
        return False

    def _calls(self, syntax: Syntax, *, bare: bool) -> Reading[None]:
        """Each call is judged alone, and the markup after it shares its fate."""
        opening = yield from syntax.open_block(self._cursor, bare=bare)
        first, sound, more = True, True, not opening.is_empty
        while more:
            attempt = self._attempt(bare=bare)
            sound = yield from self._call(syntax.read_call(self._cursor, attempt), attempt, tentative=bare and first)
            first, more = False, (yield from syntax.continue_block(self._cursor, opening))
            self._pass_on(is_markup=sound)
        yield from syntax.close_block(self._cursor, opening)
        self._pass_on(is_markup=sound)

    def _call(self, reading: Reading[ToolCall], attempt: Attempt, *, tentative: bool = False) -> Reading[bool]:
        try:
            call = yield from reading
        except BrokenCall as fault:
            if tentative and isinstance(fault, NoCall):
                raise
            self._give_up()
            return False
        self._transcript.add(Passage(self._cursor.release(), call, repaired=attempt.repaired))
        return True

    def _attempt(self, *, bare: bool = False) -> Attempt:
        closers = self._think_tags[1:] if self._transcript.thinking else ()
        return Attempt(self._tools, self._boundaries.union(closers), bare)

    def _give_up(self, *, counted: bool = True) -> None:
        """What looked like a call is text."""
        if not self._transcript.thinking:
            self._transcript.counts.broken += counted
        elif (think := self._format.think_tags) and self._cursor.back_to(think.close):
            # An abandoned draft ran over the end of the reasoning. Going back only once keeps the work linear.
            self._reads_drafts = False
        self._pass_on()

    def _pass_on(self, *, is_markup: bool = False) -> None:
        if source := self._cursor.release():
            self._transcript.add(Passage(source, is_markup=is_markup))

    # Channels

    def _message(self, channels: Channels) -> Reading[None]:
        self._transcript.thinking = False
        header = yield from channels.read_header(self._cursor)
        if header is None:
            self._pass_on()
            yield from self._answer(self._syntaxes)
        elif header.tool:
            yield from self._call_message(channels, header)
        elif header.is_reasoning and self._format.reasoning_parser:
            self._cursor.release()
            self._transcript.thinking = True
            yield from self._prose(self._boundaries)
        else:
            self._cursor.release()
            yield from self._answer(self._syntaxes)
        if (yield from self._cursor.accept(*channels.ends)):
            self._cursor.release()
            self._transcript.thinking = False

    def _call_message(self, channels: Channels, header: Header) -> Reading[None]:
        """The header is still held, so that a call which breaks comes back with its recipient."""
        wanted = bool(self._tools and self._format.family and self._format.family.syntax is channels)
        bodies = [channels.body] if wanted and channels.body else []
        if wanted and not bodies:
            attempt = self._attempt()
            yield from self._call(channels.read_call(self._cursor, header, attempt), attempt)
        elif not (yield from self._block(bodies)):
            self._give_up(counted=wanted)
        yield from self._answer(bodies)


def _openers(syntaxes: Sequence[Syntax]) -> set[str]:
    return {opener for syntax in syntaxes for opener in syntax.openers}
