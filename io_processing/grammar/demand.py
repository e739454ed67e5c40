"""The grammar of a whole reply: reasoning first, and then calls, prose or a response format."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from io_processing.conversation import JsonObject, Tool
from io_processing.ebnf.characters import ANY, CONTROL, Characters
from io_processing.ebnf.notation import JSON, Notation, gap
from io_processing.ebnf.rules import EMPTY, MAX_RULES, NEVER, Row, Rules, TooManyRules, literal
from io_processing.formats import ThinkTags
from io_processing.grammar.compiler import Compiler
from io_processing.grammar.constraints import Budget, ClientSchema, Fault, Unenforceable
from io_processing.grammar.response_format import ResponseFormat
from io_processing.output.binding import OutputFormat
from io_processing.output.handover import Handover
from io_processing.symbols.lexer import Hidden
from io_processing.syntaxes.base import Syntax
from io_processing.syntaxes.channels import Channels

ALLOWANCES = (128, 0, None)
"""What a constraint of a tool that is not strict may cost, from the first try to the last. None frees its arguments."""


@dataclass(frozen=True)
class Markup:
    """An output format without its vocabulary, and how far into it the prompt has written."""

    syntaxes: Sequence[Syntax] = ()  # the last is the model's own; with none, calls are messages of the channels
    channels: Channels | None = None
    think: ThinkTags | None = None
    written: Sequence[str] = ()
    hidden: Sequence[str] = ()

    @classmethod
    def of(cls, format: OutputFormat, handover: Handover) -> "Markup":
        hidden = tuple(tag for tag in format.tags if isinstance(tag, Hidden))
        return cls(format.syntaxes, format.channels, format.think_tags, tuple(handover.symbols), hidden)

    @property
    def is_reasoning(self) -> bool:
        if self.channels:
            return self.channels.reasoning_header in "".join(self.written)
        return bool(self.think and self.think.open in self.written[:1])


@dataclass(frozen=True)
class Demand:
    """What a reply must be like."""

    markup: Markup = field(default_factory=Markup)
    tools: Sequence[Tool] = ()
    must_call: bool = False
    several_calls: bool = True
    response_format: JsonObject | None = None
    can_check: bool = False  # the caller checks the answer against the format's schema, if the grammar needs that


@dataclass(frozen=True)
class Grammar:
    text: str  # a structural tag
    loosened: Sequence[Fault]
    cost: int  # of compiling it, roughly, in walks of the vocabulary
    costliest: Fault | None  # the constraint to blame if that takes too long
    needs_check: bool = False  # it allows answers that the response format does not


def build(demand: Demand, allowance: int | None = ALLOWANCES[0]) -> Grammar:
    """Raises Unenforceable. The work has no bound, so leave it to a process that can be killed."""
    reply = _Reply(demand, allowance)
    try:
        ebnf = reply.rules.ebnf(reply.root())
    except (TooManyRules, RecursionError):
        param = "response_format" if demand.response_format and not reply.has_reached_tools else "tools"
        reason = f"the grammar would be too intricate; the limit is {MAX_RULES} rules"
        raise Unenforceable(Fault(param, param, (), reason)) from None
    loosened = [fault for schema in reply.schemas.values() for fault in schema.loosened.values()]
    cost = reply.budget.spent + len(reply.rules) // 100
    return Grammar(_structural_tag(ebnf), loosened, cost, reply.budget.costliest, reply.needs_check)


def words_first(syntaxes: Sequence[Syntax]) -> str:
    """A structural tag for any text that begins with neither a blank nor a call, tagged, bare or fenced."""
    rules = Rules()
    first = _first_of_prose(["`", *(trigger for syntax in syntaxes for trigger in syntax.triggers)])
    return _structural_tag(rules.ebnf(first + rules.loop(ANY.row)))


def _first_of_prose(stops: Collection[str]) -> Row:
    return (~(CONTROL | Characters.of(" [{<") | Characters.of(stop[0] for stop in stops))).row


def _structural_tag(ebnf: str) -> str:
    return json.dumps({"type": "structural_tag", "format": {"type": "grammar", "grammar": ebnf}})


class _Reply:
    def __init__(self, demand: Demand, allowance: int | None) -> None:
        self.rules = Rules()
        self.budget = Budget(allowance or 0)
        self.schemas = {
            tool.name: ClientSchema(tool.parameters, "tools", f"The parameters of the tool {tool.name!r}", tool.strict)
            for tool in demand.tools
        }
        self.has_reached_tools = self.needs_check = False
        self._demand, self._markup, self._frees_arguments = demand, demand.markup, allowance is None
        self._arguments = cache(self._compile_arguments)
        self._formatted = NEVER

    def root(self) -> Row:
        if given := self._demand.response_format:
            format = ResponseFormat(self.rules, self.budget, given, is_checked=self._demand.can_check)
            formatted, self.needs_check = format.row(), format.needs_check
            self._formatted = NEVER if self._demand.must_call else formatted
        self.has_reached_tools = bool(self._demand.tools)
        if channels := self._markup.channels:
            return self._messages(channels)
        if not (think := self._markup.think):
            return self._answer(())
        # Prose that seemed to hold the reasoning would hide where the answer starts, and with it a bare call.
        hides_calls = any(syntax.bare for syntax in self._markup.syntaxes)
        answer = self.rules.named(self._answer(think.tags if hides_calls else ()))
        thoughts = self.rules.text_without([think.close]) + literal(think.close) + gap(self.rules)
        if self._markup.is_reasoning:
            return thoughts + answer
        if self._markup.written:
            return gap(self.rules) + answer
        return self.rules.optional(gap(self.rules) + literal(think.open) + thoughts) + answer

    @property
    def _allows_prose(self) -> bool:
        return not self._demand.must_call and not self._demand.response_format

    def _answer(self, stops: Collection[str]) -> Row:
        """What follows the reasoning. Its prose holds none of `stops`."""
        rules, demand = self.rules, self._demand
        syntaxes = self._markup.syntaxes if demand.tools else ()
        stops = [*stops, *(trigger for syntax in syntaxes for trigger in syntax.triggers)]
        between = self._prose(stops, syntaxes) if self._allows_prose else gap(rules)
        if demand.must_call and syntaxes and syntaxes[-1].openers:  # only the form that the model was taught
            syntaxes = [replace(syntaxes[-1], bare=False)]

        # Whatever follows a block that nothing closes could be read as one more call of it, so it ends the reply.
        closed, last = list[Row](), list[Row]()
        for syntax in syntaxes:
            if syntax.openers:
                (closed if syntax.end or syntax.array or syntax.call_start else last).append(self._block(syntax))
        block = rules.choice(*closed)
        if demand.several_calls:
            block = rules.separated(block, between) + (between if self._allows_prose else EMPTY)
        tagged = rules.choice(block, *last)
        bare = rules.choice(*(self._block(syntax, bare=True) for syntax in syntaxes if syntax.bare))
        if not self._allows_prose:
            return self._among_hidden_tags(rules.choice(self._formatted, gap(rules) + rules.choice(tagged, bare)))
        prose = next((self._opening_prose(syntax, stops) for syntax in syntaxes if syntax.bare), between)
        return rules.choice(prose + rules.optional(tagged), gap(rules) + bare)

    def _prose(self, stops: Collection[str], syntaxes: Sequence[Syntax]) -> Row:
        """A tag that only begins as a call does, such as `<|say|><|text|>` beside `<|say|>`, opens no call."""
        tags = [*self._markup.hidden, *(self._markup.think.tags if self._markup.think else ())]
        longer = [tag for tag in tags if any(tag.startswith(syntax.triggers) for syntax in syntaxes)]
        text = self.rules.text_without(stops)
        if not longer:
            return text
        text = self.rules.optional(text)  # unless told that it may be empty, XGrammar refuses a call right after a call
        return text + self.rules.loop(self.rules.one_of(longer) + text)

    def _among_hidden_tags(self, row: Row) -> Row:
        """A model that has learned to write them would be thrown off if it could not."""
        if not (hidden := self._markup.hidden):
            return row
        tags = self.rules.repeat(gap(self.rules) + self.rules.one_of(hidden), 0, len(hidden))
        return tags + gap(self.rules) + row + tags

    def _opening_prose(self, syntax: Syntax, stops: Collection[str]) -> Row:
        """Prose that the reader will not take for a call without a tag."""
        harmless = gap(self.rules) + _first_of_prose(stops) + self.rules.text_without(stops)
        return self.rules.choice(harmless, syntax.lookalike_rule(self.rules, stops))

    def _block(self, syntax: Syntax, *, bare: bool = False, only: str | None = None) -> Row:
        rules, several = self.rules, self._demand.several_calls
        names = self.schemas if only is None else [only]
        calls = (syntax.call_rule(rules, name, self._arguments(name, syntax.notation)) for name in names)
        call = rules.named(rules.choice(*calls))
        return rules.named(syntax.block_rule(rules, call, several=several, forced=not self._allows_prose, bare=bare))

    def _compile_arguments(self, name: str, notation: Notation) -> Row:
        schema = self.schemas[name]
        compiler = Compiler(self.rules, schema, self.budget, any_order=True)
        if self._frees_arguments and not schema.strict:
            schema.give_up((), "together, the tools are too costly to enforce")
            return compiler.any_arguments(notation)
        return compiler.arguments(notation)

    def _messages(self, channels: Channels) -> Row:
        rules, written = self.rules, "".join(self._markup.written)
        message, text = literal(channels.message), rules.text_without(channels.boundaries)
        assistant = literal(channels.start + "assistant")
        onward = literal(channels.end) + assistant
        answer = self._answer(channels.boundaries)
        call = self._call_message(channels)
        if self._demand.several_calls:
            call = rules.separated(call, rules.one_of(channels.ends) + assistant)

        content = channels.content_header_rule(rules)
        preamble = rules.optional(content + text + onward) if self._allows_prose else EMPTY
        thoughts = literal(channels.reasoning_header) + message + text + onward
        rest = rules.optional(thoughts) + preamble + rules.choice(content + answer, call)
        if self._markup.is_reasoning:
            rest = (EMPTY if channels.message in written else message) + text + onward + rest
        elif written:
            body = rules.choice(answer, (text if self._allows_prose else EMPTY) + onward + call)
            rest = (EMPTY if channels.message in written else message) + body
        # An end tag that does not stop this model's generation is text to the grammar.
        return rest + rules.optional(rules.one_of(channels.turn_ends))

    def _call_message(self, channels: Channels) -> Row:
        rules = self.rules

        def body(name: str) -> Row:
            return self._block(channels.body, only=name) if channels.body else self._arguments(name, JSON)

        names = () if self._markup.syntaxes else self.schemas
        return rules.choice(*(channels.call_header_rule(rules, name) + body(name) for name in names))
