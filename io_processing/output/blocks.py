"""Reads blocks of calls into the transcript, and gives up on those that have no one reading.

A broken call is read once more, as another syntax's body. Reading then goes on from where the further of the two
tries broke, so the work is linear, and a tag that was quoted inside the call is never obeyed.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Literal

from io_processing.conversation import Tool, ToolCall
from io_processing.output.binding import OutputFormat
from io_processing.output.other_bodies import Frame, OtherBodies
from io_processing.output.transcript import Passage, Transcript
from io_processing.output.untagged import read_untagged
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.symbols.lexer import is_blank
from io_processing.syntaxes import Channels, GemmaObject, JsonEnvelope, NameJson, PythonCall, XmlParameters
from io_processing.syntaxes.base import Attempt, BrokenCall, NoCall, Syntax, at_end_of_call
from io_processing.syntaxes.channels import Header
from io_processing.syntaxes.slips import sees_arguments

# Not their subclasses: one may change a call after its parent has read it, and so contradict what was streamed.
_PREVIEWED = (Channels, GemmaObject, JsonEnvelope, NameJson, PythonCall, XmlParameters)

_Verdict = Literal["sound", "broken", "withheld"]  # only a broken call is read once more


class Blocks:
    """With `own_form_only`, the body of another syntax is no call."""

    def __init__(
        self,
        format: OutputFormat,
        tools: Mapping[str, Tool],
        cursor: Cursor,
        transcript: Transcript,
        *,
        own_form_only: bool,
    ) -> None:
        self._tools = tools
        self._cursor = cursor
        self._transcript = transcript
        self._own_form_only = own_form_only
        self._think = format.think_tags
        self.syntaxes = format.syntaxes if tools else ()
        self.boundaries = format.channels.boundaries if format.channels else frozenset()
        self.reads_drafts = True
        self._is_after_broken = False

        tokens = {tag for tag, token in format.tags.items() if token is not None}
        tags = {tag for syntax in self.syntaxes for tag in syntax.tags}
        tags.update(format.channels.header_tags if format.channels else ())
        self.tokens = tags & tokens - self.boundaries  # those that are dropped where they are surplus
        self._non_openers = self.tokens - openers_of(self.syntaxes)
        self._think_opener = self._think.open if self._think and self._think.open in tokens else None

    def read_tagged(self, syntaxes: Sequence[Syntax]) -> Reading[None]:
        """From a tag. Surplus tokens stay held, so they go with a sound call and come back with a broken one."""
        cursor, openers, was_opened = self._cursor, openers_of(syntaxes), False
        while tag := (yield from self._surplus_in_front(syntaxes)):
            was_opened |= tag in openers
        opener = yield from cursor.peek()
        if opener == self._think_opener:
            cursor.release()
        elif opener not in openers or not (yield from self._block(syntaxes)):
            yield from cursor.take()
            syntax = next((syntax for syntax in syntaxes if opener in syntax.openers and not opener.isalpha()), None)
            if syntax and (yield from self._other_body(Frame.of(syntax), cursor.position)):
                yield from self._close(syntax)
            else:
                self._give_up(counted=was_opened or bool(syntax))

    def read_bare(self, syntaxes: Sequence[Syntax]) -> Reading[bool]:
        """Read a block in the family's own form without a tag. If none starts here, read nothing and give False."""
        return self._block([syntax for syntax in syntaxes if syntax.bare], bare=True)

    def read_whole_answer(self) -> Reading[bool]:
        """Read an answer that is wholly an envelope. If this one is not, read nothing and give False."""
        start = self._cursor.position
        ends = [tag for syntax in self.syntaxes for tag in Frame.of(syntax).ends]
        with suppress(BrokenCall):
            if self._add((yield from read_untagged(self._cursor, self._attempt(), ends)), repaired=True):
                yield from self._end_block(sound=True)
                return True
            self._transcript.counts.broken += 1
        self._cursor.position = start
        return False

    def read_message(self, channels: Channels, header: Header) -> Reading[None]:
        """The header is still held, so that a call which breaks comes back with its recipient."""
        cursor, body, attempt = self._cursor, channels.body, self._attempt(channels)
        yield from self.skip_surplus()
        if body and (yield from self._block([body])):
            return
        if body:
            attempt.repaired = True
            yield from cursor.accept(body.start)
        start = cursor.position
        verdict: _Verdict = "broken"
        if not body or (yield from sees_arguments(cursor, header.tool, attempt)):
            verdict = yield from self._call(channels.read_call(cursor, header, attempt), attempt)
        frame = Frame.of(body) if body else Frame(ends=channels.ends)
        reads_again = verdict == "broken" and header.tool in self._tools
        if verdict == "sound" or (reads_again and (yield from self._other_body(frame, start))):
            yield from self._close(body)
        else:
            self._give_up()

    def skip_surplus(self) -> Reading[None]:
        """Skip the tags' tokens that are next and open nothing."""
        while (yield from self._cursor.accept(*self._non_openers)):
            pass

    def pass_on(self, *, is_markup: bool = False) -> None:
        if source := self._cursor.release():
            self._transcript.add(Passage(source, is_markup=is_markup))

    def _surplus_in_front(self, syntaxes: Sequence[Syntax]) -> Reading[str]:
        """Take a tag's token, and the blanks after it, if another tag follows that it does not lead to."""
        cursor, start = self._cursor, self._cursor.position
        tag = yield from cursor.take()
        # A broken call comes back with its end tags.
        if tag in self.tokens and not (self._is_after_broken and tag in self._non_openers):
            yield from cursor.take_while(is_blank)
            following = yield from cursor.peek()
            if following in self.tokens or following in openers_of(syntaxes):
                if all((tag, following) != (syntax.start, syntax.call_start) for syntax in syntaxes):
                    return tag
            elif following == self._think_opener and not self._transcript.thinking:
                return tag
        cursor.position = start
        return ""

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
            attempt, start = self._attempt(syntax, bare=bare), self._cursor.position
            verdict = yield from self._call(syntax.read_call(self._cursor, attempt), attempt, tentative=bare and first)
            sound = verdict == "sound"
            if verdict == "broken" and not bare:
                frame = Frame.of(syntax, in_array=opening.is_array)
                sound = yield from self._other_body(frame, start, after=syntax.call_start)
            if not sound:
                self._give_up()
            first, more = False, (yield from syntax.continue_block(self._cursor, opening))
            self.pass_on(is_markup=sound)
        yield from syntax.close_block(self._cursor, opening)
        yield from self._end_block(sound=sound)

    def _call(self, reading: Reading[ToolCall], attempt: Attempt, *, tentative: bool = False) -> Reading[_Verdict]:
        try:
            call = yield from reading
        except BrokenCall as fault:
            if tentative and isinstance(fault, NoCall):
                raise
            return "broken"
        return "sound" if self._add([call], repaired=attempt.repaired) else "withheld"

    def _other_body(self, frame: Frame, start: int, *, after: str = "") -> Reading[bool]:
        """Read again from `start`, where the family's own body did not fit. It never ends short of where that broke."""
        cursor, broke_at = self._cursor, self._cursor.position
        if not self._own_form_only:
            cursor.position = start
            yield from cursor.accept(after)
            with suppress(BrokenCall):
                calls = yield from OtherBodies(cursor, frame, self._attempt()).read()
                if cursor.position >= broke_at and self._add(calls, repaired=True):
                    return True
            cursor.position = max(cursor.position, broke_at)
        return False

    def _close(self, syntax: Syntax | None) -> Reading[None]:
        """After a body that the syntax has not read itself."""
        for tag in (syntax.call_end, syntax.end) if syntax else ():
            yield from self._cursor.accept(tag)
        yield from self._end_block(sound=True)

    def _end_block(self, *, sound: bool) -> Reading[None]:
        """After a sound call, the tokens that are left over are markup: also an opening one, if the turn ends on it."""
        cursor = self._cursor
        if sound:
            yield from self.skip_surplus()
            end = cursor.position
            opened = yield from cursor.accept(*self.tokens)
            if not (opened and (yield from at_end_of_call(cursor)) and cursor.at_stop):
                cursor.position = end
        self.pass_on(is_markup=sound)

    def _add(self, calls: Collection[ToolCall], *, repaired: bool) -> bool:
        """Calls that were read as one go together: if the tool of one is withheld, none is added."""
        if any(call.name in self._transcript.withheld for call in calls):
            return False
        self._is_after_broken = False
        for call in calls:
            self._transcript.add(Passage(self._cursor.release(), call, repaired=repaired))
        return True

    def _attempt(self, syntax: Syntax | Channels | None = None, *, bare: bool = False) -> Attempt:
        """Without `syntax`, it is at a form that the family does not write, and the call is held until it is whole."""
        closers = [self._think.close] if self._think and self._transcript.thinking else []
        audience = self._transcript if self._transcript.in_pieces and type(syntax) in _PREVIEWED else None
        boundaries = self.boundaries.union(closers)
        return Attempt(self._tools, boundaries, bare, own_form_only=self._own_form_only, audience=audience)

    def _give_up(self, *, counted: bool = True) -> None:
        """What looked like a call is text."""
        self._is_after_broken |= counted
        if not self._transcript.thinking:
            self._transcript.counts.broken += counted
        elif self._think and self._cursor.back_to(self._think.close):
            # An abandoned draft ran over the end of the reasoning. Going back only once keeps the work linear.
            self.reads_drafts = False
        self.pass_on()


def openers_of(syntaxes: Sequence[Syntax]) -> set[str]:
    return {opener for syntax in syntaxes for opener in syntax.openers}
