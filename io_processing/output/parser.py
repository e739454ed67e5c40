"""The one parser that serves streamed and unary replies."""

from collections.abc import Collection, Iterable, Sequence
from typing import ClassVar, Generic, TypeVar, cast

from io_processing.conversation import Event, Tool
from io_processing.output.binding import OutputFormat
from io_processing.output.handover import Handover, read_handover
from io_processing.output.pieces import CallProgress
from io_processing.output.reader import Reader
from io_processing.output.transcript import Transcript
from io_processing.symbols.cursor import Cursor
from io_processing.symbols.lexer import Lexer

_Event = TypeVar("_Event")


class _Parser(Generic[_Event]):
    _in_pieces: ClassVar[bool]

    def __init__(
        self,
        format: OutputFormat,
        prompt: Sequence[int] | Handover,
        tools: Sequence[Tool] = (),
        *,
        guided: bool = False,
        prefill: bool = False,
        withheld: Collection[str] = (),
    ) -> None:
        handover = prompt if isinstance(prompt, Handover) else read_handover(format, prompt, prefill=prefill)
        continues = prefill or handover.mid_text
        self._lexer = Lexer(format.vocabulary, format.tags, format.end_tokens, guided=guided, continues=continues)
        self._cursor = Cursor(handover.symbols)
        expects_calls = bool(tools and format.family)
        self._transcript = Transcript(
            format.new_call_id, frozenset(withheld), expects_calls=expects_calls, in_pieces=self._in_pieces
        )
        # The reader knows the withheld names too, or it might mend one into the name of another tool.
        by_name = {tool.name: tool for tool in (*map(Tool, withheld), *tools)} if tools else {}
        reader = Reader(
            format,
            by_name,
            self._cursor,
            self._transcript,
            guided=guided,
            resumes=handover.mid_text,
            continues=continues,
        )
        self._reading = reader.read()
        self.counts = self._transcript.counts
        self.reasoning_tokens = 0
        next(self._reading, None)

    @property
    def is_reasoning(self) -> bool:
        return self._transcript.thinking

    def feed(self, ids: Iterable[int]) -> list[_Event]:
        for token in ids:  # one by one, so that their grouping cannot matter
            was_thinking = self._transcript.thinking
            self._cursor.extend(self._lexer.feed(token))
            next(self._reading, None)
            self.reasoning_tokens += was_thinking or self._transcript.thinking
        return cast("list[_Event]", self._transcript.take_events())

    def finish(self, *, cut: bool) -> list[_Event]:
        """Release all that is held. `cut` says that the reply was ended from outside, as by a token limit."""
        self._cursor.extend(self._lexer.finish())
        self._cursor.close(cut=cut)
        next(self._reading, None)
        return cast("list[_Event]", self._transcript.take_events())


class OutputParser(_Parser[Event]):
    """Parses one reply: `feed` it the generated ids, in any grouping, then `finish`.

    Calls are looked for only if there are `tools`. Set `guided` if a grammar constrains the reply: it may force a tag
    to be spelled out, and a call counts only in the family's own form, since any other has escaped the grammar.
    Set `prefill` if the prompt ends with the start of the assistant's own text.
    A call of a tool whose name is `withheld` comes back as content, as a broken one does.
    `prompt` is the prompt's ids, or the handover that has been read from them already.
    """

    _in_pieces = False


class PiecewiseParser(_Parser[Event | CallProgress]):
    """Gives the events of `OutputParser`, and before each `ToolCall` a `CallStart` and its `ArgumentsPiece`s.

    A call that has started may end in `CallAbandoned` instead.
    """

    _in_pieces = True
