"""Play a reply through the real parser, to see whether a format gives back the message that it was written from."""

import json
from collections.abc import Sequence

from io_processing.conversation import Content, Message, Reasoning, ToolCall
from io_processing.inference.samples import AWKWARD_TOOLS, PLAIN_TOOLS
from io_processing.output.binding import OutputFormat
from io_processing.output.parser import OutputParser


def reads_back(format: OutputFormat, reply: str, message: Message, *, guided: bool, may_repair: bool = True) -> bool:
    """With `guided`, as under a grammar, only the family's own form is read."""
    parser = OutputParser(format, [], [*PLAIN_TOOLS, *AWKWARD_TOOLS], guided=guided)
    events = parser.feed(format.vocabulary.encode_parts(format.vocabulary.split(reply))) + parser.finish(cut=False)
    content, reasoning = ("".join(it.text for it in events if isinstance(it, kind)) for kind in (Content, Reasoning))
    return (
        (content.strip(), reasoning.strip()) == (message.content, message.reasoning)
        and _values([event for event in events if isinstance(event, ToolCall)]) == _values(message.tool_calls)
        and (may_repair or not parser.counts.repaired)
    )


def _values(calls: Sequence[ToolCall]) -> list[tuple[str, str]]:
    """As text, since Python holds 1 and True equal."""
    return [(call.name, json.dumps(json.loads(call.arguments), sort_keys=True)) for call in calls]
