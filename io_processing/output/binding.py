"""A tool format and a reasoning format, bound to one model's vocabulary."""

import secrets
import string
from collections.abc import Iterable, Mapping, Sequence

from io_processing import formats
from io_processing.formats import Family, ReasoningFormat, ThinkTags
from io_processing.symbols.lexer import Hidden
from io_processing.syntaxes.base import Syntax
from io_processing.syntaxes.channels import Channels
from io_processing.vocabulary import Vocabulary

_ID_CHARACTERS = string.ascii_letters + string.digits


class OutputFormat:
    """How one model writes its replies. Build it once and share it between parsers.

    A parser is given by name or as an object. Raises ValueError for an unknown name, and TagError if the vocabulary
    lacks a token that a format needs.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        tool_parser: str | Family | None,
        reasoning_parser: str | ReasoningFormat | None,
        end_tokens: Iterable[int] = (),
    ) -> None:
        tokens = vocabulary.control_tokens
        family = _newest(formats.find_family(tool_parser), tokens) if tool_parser else None
        reasoning = formats.find_reasoning(reasoning_parser) if reasoning_parser else None
        chosen = [part for part in (family, reasoning) if part]
        for part in chosen:
            for tag in part.tokens:
                vocabulary.require(tag)
        channels = {part.syntax for part in chosen if isinstance(part.syntax, Channels)}
        if family and reasoning and len(channels) > 1:
            raise ValueError(f"the tool parser {family.name} cannot go with the reasoning parser {reasoning.name}")

        self.vocabulary = vocabulary
        self.family = family
        self.tool_parser = family.name if family else None
        self.reasoning_parser = reasoning.name if reasoning else None
        self.channels = channels.pop() if channels else None
        self.think_tags = reasoning.syntax if reasoning and isinstance(reasoning.syntax, ThinkTags) else None
        self.syntaxes: tuple[Syntax, ...] = ()  # those that may stand in prose, in the order to try them
        if family and isinstance(family.syntax, Syntax):
            self.syntaxes = (*family.also_reads, family.syntax)

        tags = [tag for part in (*(part.syntax for part in chosen), *self.syntaxes) for tag in part.tags]
        tags += [Hidden(tag) for part in chosen for tag in part.hidden]  # of two equal keys, the first stays
        self.tags: Mapping[str, int | None] = {tag: tokens.get(tag) for tag in tags}
        own_ends = [tokens[text] for part in chosen for text in part.end_tokens if text in tokens]
        message_end = tokens.get(self.channels.end) if self.channels else None
        self.end_tokens = frozenset(token for token in (*end_tokens, *own_ends) if token != message_end)

    def new_call_id(self) -> str:
        prefix, length = ("", 9) if self.family and self.family.nine_character_ids else ("call_", 24)
        return prefix + "".join(secrets.choice(_ID_CHARACTERS) for _ in range(length))

    def end_of_reasoning(self, *, may_call: bool) -> list[int]:
        """The tokens that close the reasoning, for a model that has not."""
        if channels := self.channels:
            answer = "" if may_call else channels.content_header + channels.message
            return self._encode(f"{channels.end}{channels.start}assistant{answer}")
        return self._encode(f"\n{self.think_tags.close}\n\n") if self.think_tags else []

    def start_of_answer(self, written: Sequence[int]) -> list[int]:
        """The tokens that must follow `written` before the model can address the user."""
        if not (channels := self.channels):
            return []
        header = channels.content_header + channels.message
        if not written:
            return self._encode(header)
        end = "" if self.vocabulary.text(written[-1]) == channels.end else channels.end
        return self._encode(f"{end}{channels.start}assistant{header}")

    def _encode(self, markup: str) -> list[int]:
        return self.vocabulary.encode_parts(self.vocabulary.split(markup))


def _newest(family: Family, tokens: Mapping[str, int]) -> Family:
    successor = formats.find_family(family.successor) if family.successor else None
    return successor if successor and all(tag in tokens for tag in successor.tokens) else family
