"""What the syntaxes share: how to read, write and constrain the framing around calls, and the reading of a name."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from io_processing.conversation import Tool, ToolCall
from io_processing.ebnf.notation import JSON, Notation, gap
from io_processing.ebnf.rules import EMPTY, NEVER, Row, Rules, literal
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.symbols.lexer import is_blank, is_tag

ARGUMENT_KEYS = ("arguments", "parameters")
LOOSE_ARGUMENT_KEYS = ("args", "params", "input")  # everyday keys, which count only in a plain envelope


class BrokenCall(Exception):
    """The text has no reading as a call, or more than one."""


class NoCall(BrokenCall):
    """Nor does the text look as if it was meant to be one."""


class Audience(Protocol):
    """Takes a call while it is being written."""

    def start_call(self, name: str) -> bool:
        """Gives False if it will take this call only whole."""

    def write_arguments(self, text: str, ending: str) -> None:
        """`ending` would close the member that `text` leaves open."""


@dataclass
class Attempt:
    """The reading of one call."""

    tools: Mapping[str, Tool]
    boundaries: frozenset[str]  # tags that end the message or the reasoning around the call
    bare: bool  # no tag announced the call
    repaired: bool = False
    own_form_only: bool = False  # what would be another family's form is no slip
    audience: Audience | None = None


@dataclass(frozen=True)
class Opening:
    """How a block of calls was in fact opened."""

    is_array: bool
    holds_several: bool
    is_empty: bool


@dataclass(frozen=True, kw_only=True)
class Syntax(ABC):
    """A block is written `start padding [ call separator call ] padding end`, and `gap` stands between blocks.

    The fields give the form that the model was trained on. Reading is more lenient: any whitespace will do, the
    brackets of an array are optional, and so are end tags.
    """

    start: str = ""
    end: str = ""
    padding: str = ""
    array: bool = False
    separator: str | None = None  # None: each call has a block of its own
    gap: str = ""
    call_start: str = ""  # tags around each call, inside the block
    call_end: str = ""
    bare: bool = False  # at the very start of the answer, a block needs no start tag

    first_characters: ClassVar[str] = ""  # what a call begins with, if not with a tag
    reads_arrays: ClassVar[bool] = False

    @abstractmethod
    def read_call(self, cursor: Cursor, attempt: Attempt) -> Reading[ToolCall]:
        """Read one call, and no further than it takes to know that its arguments are whole. Raises BrokenCall."""

    def write_call(self, call: ToolCall) -> str:
        """What stands between `call_start` and `call_end`. Without it, prompts show calls in a default syntax."""
        raise NotImplementedError

    @abstractmethod
    def call_rule(self, rules: Rules, name: str, arguments: Row) -> Row:
        """The grammar of one call, given that of its arguments."""

    @property
    def notation(self) -> Notation:
        """How a grammar is to spell the arguments."""
        return JSON

    @property
    def inner_tags(self) -> tuple[str, ...]:
        return ()

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openers, *self.inner_tags, self.call_end, self.end)))

    @property
    def openers(self) -> tuple[str, ...]:
        """Models skip the outer tag at times, so `call_start` opens a block too."""
        return tuple(filter(None, (self.start, self.call_start)))

    def open_block(self, cursor: Cursor, *, bare: bool) -> Reading[Opening]:
        """Read up to the first call. Raises NoCall."""
        opener = "" if bare else (yield from cursor.accept(self.start))
        is_array = self.reads_arrays and bool((yield from cursor.accept("[")))
        # With no tag, or an everyday word for one, only the exact form counts.
        announced = not bare and not opener.isalpha()
        if announced and is_array:
            return Opening(is_array, holds_several=True, is_empty=(yield from cursor.upcoming()) == "]")
        if (announced or is_array or not self.array) and (yield from self._sees_call(cursor)):
            return Opening(is_array, holds_several=bare or bool(opener), is_empty=False)
        raise NoCall

    def continue_block(self, cursor: Cursor, opening: Opening) -> Reading[bool]:
        """Read what follows a call, and give whether another is next."""
        yield from cursor.accept(self.call_end)
        if opening.is_array:
            if (yield from cursor.accept(",")):
                upcoming = yield from cursor.upcoming()
                return len(upcoming) == 1 and upcoming != "]"
        elif not self.array:
            yield from cursor.accept((self.separator or "").strip())
        recognizable = bool(self.call_start or self.first_characters)
        return opening.holds_several and recognizable and (yield from self._sees_call(cursor))

    def close_block(self, cursor: Cursor, opening: Opening) -> Reading[None]:
        if opening.is_array:
            yield from cursor.accept("]")
        yield from cursor.accept(self.end)

    def write(self, calls: Sequence[ToolCall]) -> str:
        """The calls as a model writes them."""
        written = [self.call_start + self.write_call(call) + self.call_end for call in calls]
        blocks = written if self.separator is None else [self.separator.join(written)]
        layout, end = "[{}]" if self.array else "{}", self.end if self.start else ""
        return self.gap.join(self.start + self.padding + layout.format(block) + self.padding + end for block in blocks)

    def block_rule(self, rules: Rules, call: Row, *, several: bool, forced: bool, bare: bool) -> Row:
        """With `forced`, the block holds a call and has its start tag."""
        most = None if several else 1
        array = row = NEVER
        if self.array or (self.reads_arrays and self.end):
            may_be_empty = not (forced or bare or self.start.isalpha())
            array = JSON.array(rules, rules.separated(call, JSON.comma(rules), most), or_empty=may_be_empty)
        if not self.array:
            separator = literal((self.separator or "").strip()) + gap(rules)
            row = rules.separated(call, separator, 1 if self.separator is None else most)
        inside = rules.choice(array, row)
        if bare or not self.start:
            return inside
        end = gap(rules) + literal(self.end) if self.end else EMPTY
        block = literal(self.start) + gap(rules) + inside + end
        return rules.choice(block, inside + rules.optional(end)) if self.call_start and not forced else block

    def lookalike_rule(self, rules: Rules, stops: Collection[str]) -> Row:
        """Text without `stops` that may begin as a bare call does, but will not be read as one."""
        return NEVER

    @property
    def triggers(self) -> tuple[str, ...]:
        """What starts a call in the middle of prose."""
        if self.start.isalpha():
            return tuple(self.start + blank + "[" for blank in ("", " ", "\n"))
        return self.openers

    def _sees_call(self, cursor: Cursor) -> Reading[bool]:
        start = cursor.position
        yield from cursor.take_while(is_blank)
        seen = yield from cursor.sees([self.call_start] if self.call_start else self.first_characters)
        cursor.position = start
        return seen


def read_name(cursor: Cursor, attempt: Attempt) -> Reading[str]:
    """A tool's name that stands without quotes."""
    yield from cursor.take_while(is_blank)
    name = yield from cursor.take_while(lambda symbol: len(symbol) == 1 and symbol not in "\n\"'<>()[]{},=")
    return checked_name(name, attempt)


def checked_name(text: str, attempt: Attempt) -> str:
    """Any one word is passed on as a name. Several words are prose, unless a tool is really called that."""
    name = text.strip()
    if name not in attempt.tools and not (name and name.isprintable() and " " not in name):
        raise NoCall
    return name


def at_end_of_call(cursor: Cursor) -> Reading[bool]:
    """Skip blanks, and give whether a tag or the model's own end of turn is next."""
    yield from cursor.take_while(is_blank)
    return is_tag((yield from cursor.peek())) or cursor.at_stop
