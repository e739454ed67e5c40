"""Plays replies through the parser. In a reply or a prompt, ⟦X⟧ is the single token X and all else is ordinary text."""

import json
import re
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import cycle
from pathlib import Path

from io_processing import Content, OutputFormat, OutputParser, Reasoning, Tool, ToolCall, Vocabulary
from scripts.support.playback import TAGS

FOLDER = Path(__file__).parents[2] / "cases"
CASES = [
    json.loads(line)
    for name in ("replies.jsonl", "drift.jsonl")
    for line in (FOLDER / name).read_text(encoding="utf-8").splitlines()
]
TOOLS = {
    name: Tool(name, parameters=tool["function"]["parameters"])
    for name, tool in json.loads((FOLDER / "tools.json").read_text(encoding="utf-8")).items()
}
MARKED = re.compile("⟦(.*?)⟧")


def spelled(marked):
    return MARKED.sub(r"\1", marked)


def write_calls(model, calls):
    """`calls` are (name, arguments) pairs. The syntax's tags are marked as tokens, but not those inside a value."""
    syntax = _with_marked_tags(model.format.family.syntax, model.control)
    return syntax.write([ToolCall(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls])


def _with_marked_tags(syntax, tokens):
    def mark(name, value):
        if is_dataclass(value):
            return _with_marked_tags(value, tokens)
        if name == "call_header":
            return re.sub(r"<\|\w+\|>", lambda tag: mark("", tag[0]), value)
        return f"⟦{value}⟧" if value in tokens else value

    return replace(syntax, **{part.name: mark(part.name, getattr(syntax, part.name)) for part in fields(syntax)})


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # (name, arguments as JSON text)

    @classmethod
    def of(cls, events):
        return cls(
            "".join(event.text for event in events if isinstance(event, Reasoning)),
            "".join(event.text for event in events if isinstance(event, Content)),
            [(event.name, event.arguments) for event in events if isinstance(event, ToolCall)],
        )

    @property
    def values(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class Model:
    """A family's control tokens, and an ordinary token for any run of bytes, so that text can be cut anywhere."""

    def __init__(self, tool_parser, reasoning_parser=None, *, tags=None, **vocabulary_options):
        names = [name for name in (tool_parser, reasoning_parser) if name]
        entries = [tags] if tags else [TAGS[name] for name in (names[:1] if names[0] == "nemotron_nano_v2" else names)]
        special, added = ({tag for entry in entries for tag in entry[kind]} for kind in ("special", "added"))
        self.control = {tag: token for token, tag in enumerate(sorted(special | added))}
        self._pieces = [tag.encode() for tag in self.control]
        self._ordinary = {}
        self.eos = self.control[entries[0]["eos"]]
        self.vocabulary = Vocabulary(
            self._pieces,
            self.encode,
            special=[self.control[tag] for tag in special],
            added=[self.control[tag] for tag in added],
            **vocabulary_options,
        )
        self.format = OutputFormat(self.vocabulary, tool_parser, reasoning_parser, [self.eos])

    def encode(self, marked, sizes=(3,)):
        """`sizes` are the lengths in bytes of the ordinary tokens, used in turn."""
        ids, sizes = [], cycle(sizes)
        for index, part in enumerate(MARKED.split(marked)):
            if index % 2:
                ids.append(self.control[part])
                continue
            data, start = part.encode(), 0
            while piece := data[start : start + next(sizes)]:
                if piece not in self._ordinary:
                    self._ordinary[piece] = len(self._pieces)
                    self._pieces.append(piece)
                ids.append(self._ordinary[piece])
                start += len(piece)
        return ids

    def parser(self, prompt="", tools=None, kind=OutputParser, **options):
        tools = list(TOOLS.values()) if tools is None else tools
        return kind(self.format, self.encode(prompt), tools, **options)

    def reply(self, output, *, cut=False, sizes=(3,), **options):
        parser = self.parser(**options)
        ids = self.encode(output, sizes) + ([] if cut else [self.eos])
        return Reply.of(parser.feed(ids) + parser.finish(cut=cut))
