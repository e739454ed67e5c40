"""Choose a model's parsers from its template and vocabulary. The formats' own data is all that it goes by."""

import json
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from typing import Generic

from io_processing.conversation import ToolCall
from io_processing.formats import FAMILIES, REASONING_FORMATS, F, Family, ReasoningFormat, ThinkTags
from io_processing.inference import Learner
from io_processing.inference.round_trip import reads_back
from io_processing.output.binding import OutputFormat
from io_processing.output.parser import OutputParser
from io_processing.prompt import probe
from io_processing.prompt.template import ChatTemplate
from io_processing.syntaxes import Channels, JsonEnvelope
from io_processing.vocabulary import Vocabulary


@dataclass(frozen=True)
class Verdict(Generic[F]):
    """With `built_in_tools`, the parser can read calls only if the built-in prompt asks for them."""

    parser: str | F | None  # a name, or else a format that was learned from the template
    reason: str
    built_in_tools: bool = False
    is_guess: bool = False  # only the vocabulary speaks for it, which a model may share with others of its family

    def __str__(self) -> str:
        return f"{self.name or 'none'} ({self.reason})"

    @property
    def name(self) -> str | None:
        return self.parser if self.parser is None or isinstance(self.parser, str) else self.parser.name


def detect_tool_parser(
    template: ChatTemplate | None, vocabulary: Vocabulary, end_tokens: Collection[int] = ()
) -> Verdict[Family]:
    """`end_tokens` are the ids at which the model's own settings stop generation."""
    if template and probe.probe(template).calls:
        return _by_written_calls(template, Learner(template, vocabulary, end_tokens))
    if template and (family := _best_fit(FAMILIES.values(), template.source)):
        return Verdict(family.name, f"the template mentions {family.syntax.tags[0]}")
    # One token may be a leftover of the base model. Several, or one that a format insists on, are a sign.
    tokens = vocabulary.control_tokens
    signalled = [family for family in FAMILIES.values() if family.tokens or len(_tags_in(family, tokens)) > 1]
    if family := _best_fit(signalled, tokens):
        return Verdict(family.name, f"the vocabulary has {family.syntax.tags[0]}")
    return Verdict("hermes3", "the model has no tool format, so the built-in tool prompt is used", True)


def detect_reasoning_parser(
    template: ChatTemplate | None, vocabulary: Vocabulary, tool_parser: str | None, end_tokens: Collection[int] = ()
) -> Verdict[ReasoningFormat]:
    # Several formats share their tags. The one named after the tool parser comes first.
    formats = sorted(REASONING_FORMATS.values(), key=lambda format: format.name != tool_parser)
    if formats[0].name == tool_parser and not isinstance(formats[0].syntax, ThinkTags):
        return Verdict(tool_parser, "its channels carry both reasoning and calls")
    learned = Learner(template, vocabulary, end_tokens).reasoning_format() if template else None
    if learned and not any(_has_same_tags(learned, format) for format in formats):
        return Verdict(learned, "its tags were learned from the template")
    places: dict[str, Container[str]] = {
        "the template mentions": template.source if template else "",
        "the vocabulary has": vocabulary.control_tokens,
    }
    for finding, place in places.items():
        for format in formats:
            if isinstance(format.syntax, ThinkTags) and (tags := [tag for tag in format.syntax.tags if tag in place]):
                return Verdict(format.name, f"{finding} {tags[0]}", is_guess=place is vocabulary.control_tokens)
    return Verdict(None, "neither the template nor the vocabulary has reasoning tags")


def _has_same_tags(learned: ReasoningFormat, known: ReasoningFormat) -> bool:
    think = known.syntax
    return isinstance(think, ThinkTags) and learned.syntax.tags == (think.open + think.label, think.close)


def _by_written_calls(template: ChatTemplate, learner: Learner) -> Verdict[Family]:
    prompt, reply = probe.written_call(template)
    written = learner.written_calls()
    # Some templates ask for a tag, and then leave it out of past calls. The model goes by what it is asked.
    if written.startswith(("{", "[{")) and (family := _asked_for_in(prompt)):
        return Verdict(family.name, f"the template asks for calls that begin with {family.syntax.tags[0]}")
    reader = _reader_of(template.source, prompt, reply)
    if not (reader and _fits_exactly(reader, written, learner)) and (family := learner.family()):
        return Verdict(family, "it was learned from the template, and reads back the calls that the template wrote")
    if reader and _opens(reader, reply):
        return Verdict(reader.name, "it reads back a call that the template wrote")
    return Verdict("hermes3", "no parser reads the template's calls, so the built-in tool prompt is used", True)


def _asked_for_in(prompt: str) -> Family | None:
    envelopes = ((family, family.syntax) for family in FAMILIES.values() if isinstance(family.syntax, JsonEnvelope))
    shown = [family for family, syntax in envelopes if any(trigger in prompt for trigger in syntax.triggers)]
    return _best_fit(shown, prompt)


def _opens(family: Family, reply: str) -> bool:
    """Readers forgive a missing outer tag, but in a template it is the sign of another format."""
    return isinstance(family.syntax, Channels) or not family.syntax.openers or family.syntax.openers[0] in reply


def _fits_exactly(family: Family, written: str, learner: Learner) -> bool:
    """Whether the family reads several calls too, with nothing to mend and nothing left over."""
    if isinstance(family.syntax, Channels):
        return True
    format = OutputFormat(Vocabulary.of_bytes([*family.syntax.tags, *family.end_tokens]), family, None)
    return _opens(family, written) and reads_back(format, written, learner.plain_calls, guided=True, may_repair=False)


def _tags_in(family: Family, place: Container[str]) -> list[str]:
    return [tag for tag in dict.fromkeys(family.syntax.tags) if tag in place]


def _best_fit(families: Iterable[Family], place: Container[str]) -> Family | None:
    """Of the families whose opening tag is there: the one with most tags found, and then with fewest missed."""
    tagged = [family for family in families if family.syntax.tags]
    fitting = [family for family in tagged if all(tag in place for tag in (family.syntax.tags[0], *family.tokens))]
    return max(fitting, key=lambda family: (len(_tags_in(family, place)), -len(family.syntax.tags)), default=None)


def _reader_of(source: str, prompt: str, reply: str) -> Family | None:
    """Readers are lenient, so several may succeed. The one with most tags in the reply is meant."""
    known = source + prompt + reply
    readers = [family for family in FAMILIES.values() if _reads_back(family, _tags_in(family, known), prompt, reply)]
    return max(readers, key=lambda family: len(_tags_in(family, reply)), default=None)


def _reads_back(family: Family, tags: list[str], prompt: str, reply: str) -> bool:
    """On a made-up vocabulary, so that a model which lacks a token of its own format fails to load, and says why."""
    if not set(family.tokens) <= set(tags):
        return False
    vocabulary = Vocabulary.of_bytes(tags)
    format = OutputFormat(vocabulary, family.name, None)
    parser = OutputParser(format, vocabulary.encode(prompt), [probe.TOOL], guided=True)  # only the family's own form
    events = parser.feed(vocabulary.encode(reply)) + parser.finish(cut=False)
    calls = [(event.name, json.loads(event.arguments)) for event in events if isinstance(event, ToolCall)]
    return calls[:1] == [(probe.CALL.name, json.loads(probe.CALL.arguments))]
