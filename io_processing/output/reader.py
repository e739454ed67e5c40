"""Reads a reply from start to end: messages, reasoning and prose, and the places where calls may begin.

Each symbol is read a bounded number of times.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from io_processing.conversation import Tool
from io_processing.formats import ThinkTags
from io_processing.output.binding import OutputFormat
from io_processing.output.blocks import Blocks, openers_of
from io_processing.output.transcript import Transcript
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.symbols.lexer import is_blank
from io_processing.syntaxes import literals
from io_processing.syntaxes.base import BrokenCall, Syntax
from io_processing.syntaxes.channels import Channels


class Reader:
    """With `continues`, the prompt wrote the reply's first words. With `resumes`, they are in its first block."""

    def __init__(
        self,
        format: OutputFormat,
        tools: Mapping[str, Tool],
        cursor: Cursor,
        transcript: Transcript,
        *,
        guided: bool,
        resumes: bool,
        continues: bool,
    ) -> None:
        self._format = format
        self._tools = tools
        self._cursor = cursor
        self._transcript = transcript
        self._resumes = resumes
        self._json_starts = ("{", "[", '"') if guided else ("{", "[")
        # A grammar knows only the family's own form. A call in any other has escaped it, or is a response format.
        self._blocks = Blocks(format, tools, cursor, transcript, own_form_only=guided)
        self._may_be_envelope = bool(tools and format.family) and not guided and not continues
        self._unclosed_channels = None if guided else format.channels
        self._syntaxes = self._blocks.syntaxes
        self._boundaries = self._blocks.boundaries
        self._think_tags = format.think_tags.tags if format.think_tags else ()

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
        # Once the answer has begun, a spelled <think> is the answer's subject. Only its token is still a tag.
        think_tokens = {tag for tag in self._think_tags if self._format.tags[tag] is not None}
        marks = openers_of(syntaxes) | self._blocks.tokens | think_tokens | self._boundaries
        if not (yield from self._calls_without_tag(syntaxes)) and marks:
            yield from self._json_answer()
        while (mark := (yield from self._prose(marks))) and mark not in self._boundaries:
            if mark in think_tokens:
                yield from self._think_tag()
            else:
                yield from self._blocks.read_tagged(syntaxes)

    def _calls_without_tag(self, syntaxes: Sequence[Syntax]) -> Reading[bool]:
        if (yield from self._blocks.read_bare(syntaxes)):
            return True
        is_first = self._may_be_envelope and not self._transcript.has_answered
        return is_first and (yield from self._blocks.read_whole_answer())

    def _prose(self, marks: Collection[str]) -> Reading[str]:
        """Pass text on as it arrives. Gives the mark that it stopped before, or END."""
        channels = self._unclosed_channels
        stops = {*marks, "t"} if channels else marks  # "to=" may begin a header whose start tag is missing
        while (symbol := (yield from self._cursor.peek())) and symbol not in marks:
            if channels and symbol in stops and (yield from channels.sees_header(self._cursor)):
                return channels.start
            self._cursor.position += 1
            self._cursor.skip_arrived(lambda symbol: symbol not in stops)
            self._blocks.pass_on()
        return symbol

    def _json_answer(self) -> Reading[None]:
        """Stream an answer that is JSON, since the tags inside its strings are text."""
        if (yield from self._cursor.upcoming()) in self._json_starts:
            with suppress(BrokenCall):
                for _ in literals.scan(self._cursor):
                    self._blocks.pass_on()
                    yield
            self._blocks.pass_on()

    def _think_tag(self) -> Reading[bool]:
        """Read a block of reasoning if one is next, or drop a closing tag that closes nothing."""
        think = self._format.think_tags
        if not think or not (tag := (yield from self._cursor.accept(*think.tags))):
            return False
        if tag == think.open:
            self._transcript.thinking = True
            if not self._resumes:
                yield from self._cursor.take_exactly(think.label)
                while (yield from self._repeated_opening(think)):
                    pass
                self._transcript.trim()
            self._resumes = False
            self._cursor.release()
            if not (yield from self._thoughts(think.close)):
                return False
        self._transcript.thinking = False
        self._transcript.trim()
        yield from self._drop_markup()
        return True

    def _repeated_opening(self, think: ThinkTags) -> Reading[bool]:
        """Take the opening tag, or the label on a line of its own. Models write them again after the prompt."""
        cursor, start = self._cursor, self._cursor.position
        if (yield from cursor.accept(think.open)):
            yield from cursor.take_exactly(think.label)
            return True
        yield from cursor.take_while(is_blank)
        if think.label and (yield from cursor.take_exactly(think.label + "\n")):
            return True
        cursor.position = start
        return False

    def _thoughts(self, close: str) -> Reading[bool]:
        """Gives whether the block was closed."""
        openers = openers_of(self._syntaxes if self._blocks.reads_drafts else ())
        while (yield from self._prose({close, *openers, *self._boundaries})) in openers:
            yield from self._blocks.read_tagged(self._syntaxes)
        closed = yield from self._cursor.take_exactly([close])
        self._transcript.settle_drafts(as_calls=not closed and self._cursor.at_stop)
        return closed

    def _drop_markup(self) -> Reading[None]:
        """Drop what is held, and the surplus tokens after it."""
        yield from self._blocks.skip_surplus()
        self._cursor.release()

    # Channels

    def _message(self, channels: Channels) -> Reading[None]:
        self._transcript.thinking = False
        header = yield from channels.read_header(self._cursor, self._tools)
        reads_calls = bool(self._tools and self._format.family and self._format.family.syntax is channels)
        bodies = [channels.body] if reads_calls and channels.body else []
        if header is None:
            self._blocks.pass_on()
            yield from self._answer(self._syntaxes)
        elif header.tool:
            if reads_calls:
                yield from self._blocks.read_message(channels, header)
            self._blocks.pass_on()
            yield from self._answer(bodies)
        elif header.is_reasoning and self._format.reasoning_parser:
            self._transcript.thinking = True
            yield from self._drop_markup()
            yield from self._prose(self._boundaries)
        else:
            yield from self._drop_markup()
            yield from self._answer(bodies if bodies and header.may_call else self._syntaxes)
        if (yield from self._cursor.accept(*channels.ends)):
            self._cursor.release()
            self._transcript.thinking = False
