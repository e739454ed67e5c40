"""What can be learned of one template. A format is given out only after a round trip."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from io_processing.conversation import Message
from io_processing.formats import REASONING_FORMATS, Family, ReasoningFormat, ThinkTags
from io_processing.inference import samples
from io_processing.inference.candidates import candidates
from io_processing.inference.layout import Layout
from io_processing.inference.markup import Masks, stands_out
from io_processing.inference.round_trip import reads_back
from io_processing.inference.think_tags import stripped_tags, written_tags
from io_processing.inference.turns import Turns
from io_processing.output.binding import OutputFormat
from io_processing.prompt.template import ChatTemplate
from io_processing.syntaxes.base import Syntax
from io_processing.vocabulary import Vocabulary

_NAME = "inferred"


class Learner:
    """`end_tokens` are the ids at which the model's own settings stop generation."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, end_tokens: Collection[int] = ()) -> None:
        self._vocabulary, self._end_tokens = vocabulary, end_tokens
        self._masks = Masks(vocabulary)
        self._turns = Turns(template, self._masks)
        self.plain_calls = samples.calling(*samples.PLAIN_CALLS[: 2 if self._turns.habits.parallel_calls else 1])

    def written_calls(self) -> str:
        """`plain_calls` as the template writes them, with none of the turn's other markup."""
        return self._masks.take_off(self._layout.calls_alone(self.plain_calls))

    def family(self) -> Family | None:
        for candidate in candidates(self._layout.calls_alone(self.plain_calls)):
            # With no block to end, a token after the last call ends the turn.
            ends = [self._layout.turn_end, *([] if candidate.start else [candidate.end])]
            syntax = candidate if candidate.start else replace(candidate, end="")
            if all(map(stands_out, syntax.openers)) and (syntax.openers or syntax.bare):
                syntax = self._unmasked(syntax)
                family = Family(_NAME, syntax, **self._surroundings(syntax.tags, ends))
                if self._survives(family):
                    return family
        return None

    def reasoning_format(self) -> ReasoningFormat | None:
        if not (think := self._learned_think_tags):
            return None
        tags = ThinkTags(*map(self._masks.take_off, think.tags))
        reasoning = ReasoningFormat(_NAME, tags, **self._surroundings(tags.tags, [self._layout.turn_end]))
        message = samples.saying(reasoning=samples.THOUGHT)
        _, thought, rest = self._layout.reply(message).partition(samples.THOUGHT)
        reply = think.open + samples.THOUGHT + (rest if thought else think.close + samples.ANSWER)
        format = OutputFormat(self._vocabulary, None, reasoning, self._end_tokens)
        return reasoning if reads_back(format, self._masks.take_off(reply), message, guided=False) else None

    @cached_property
    def _learned_think_tags(self) -> ThinkTags | None:
        return written_tags(self._turns) or stripped_tags(self._turns, self._masks)

    @cached_property
    def _think_tags(self) -> ThinkTags | None:
        """A template that never writes reasoning may still write an empty block."""
        known = (format.syntax for format in REASONING_FORMATS.values() if isinstance(format.syntax, ThinkTags))
        mentioned = (tags for tags in known if tags.close in self._turns.template.source)
        masked = (ThinkTags(*map(self._masks.put_on, tags.tags)) for tags in mentioned)
        return self._learned_think_tags or next(masked, None)

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._turns, self._masks, self._think_tags, self._end_tokens)

    def _unmasked(self, syntax: Syntax) -> Syntax:
        values = {field.name: getattr(syntax, field.name) for field in fields(syntax)}
        texts: dict[str, Any] = {key: self._masks.take_off(it) for key, it in values.items() if isinstance(it, str)}
        return replace(syntax, **texts)

    def _surroundings(self, tags: Iterable[str], ends: Iterable[str]) -> dict[str, Any]:
        """The fields that a family shares with a reasoning format."""
        ends = [end for end in ends if not (self._think_tags and end in self._think_tags.close)]
        return {
            "tokens": tuple(dict.fromkeys(token for tag in tags for token in self._vocabulary.split(tag)[1::2])),
            "end_tokens": tuple(map(self._masks.take_off, filter(self._masks.is_special, ends))),
            "hidden": tuple(map(self._masks.take_off, self._layout.hidden)),
        }

    def _survives(self, family: Family) -> bool:
        think = self._think_tags
        reasoning = ReasoningFormat(_NAME, ThinkTags(*map(self._masks.take_off, think.tags))) if think else None
        format = OutputFormat(self._vocabulary, family, reasoning, self._end_tokens)
        return all(
            reads_back(format, reply, message, guided=guided)
            for reply, message in self._trials(family)
            for guided in (True, False)
        )

    def _trials(self, family: Family) -> Iterator[tuple[str, Message]]:
        """The template's text for awkward messages, and the family's own."""
        calls = samples.AWKWARD_CALLS
        groups = [calls[:1], *pairwise(calls)] if self._turns.habits.parallel_calls else [[call] for call in calls]
        for message in (samples.calling(*group) for group in groups):
            yield self._masks.take_off(self._layout.reply(message)), message
        yield family.syntax.write(message.tool_calls), message
        for message in map(samples.saying, samples.AWKWARD_ANSWERS):
            yield self._masks.take_off(self._layout.reply(message)), message
