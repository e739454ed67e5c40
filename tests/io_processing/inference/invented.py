"""Chat templates that nobody has seen, drawn at random, and a model that writes whatever its template writes."""

import json
import random
import string
from dataclasses import dataclass
from functools import cached_property

from io_processing import OutputFormat, OutputParser, Tool, ToolCall, Vocabulary
from io_processing.conversation import Conversation, Message
from io_processing.detection import detect_reasoning_parser, detect_tool_parser
from io_processing.prompt import ChatTemplate, PromptBuilder
from tests.io_processing.output.replies import Reply

TURN, END = "<|turn|>", "<|eot|>"
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
TYPES = {"path": "string", "text": "string", "line": "integer", "options": "object"}
TOOLS = [
    Tool("edit.file", parameters={"type": "object", "properties": {key: {"type": it} for key, it in TYPES.items()}}),
    Tool("now"),
]
EDIT = {"path": "007", "text": 'say("hi")\n  <b>\\ é', "line": 12, "options": {"tabs": [4, {"hard": False}]}}
CALLS = [("edit.file", EDIT), ("now", {}), ("edit.file", {"line": 1})]


def said(text):
    """Jinja for exactly this text, whatever its blanks and braces."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def each_call(call, separator=""):
    return "{% for c in m.tool_calls %}" + call + "{% if not loop.last %}" + said(separator) + "{% endif %}{% endfor %}"


def each_argument(argument, separator=""):
    joint = "{% if not loop.last %}" + said(separator) + "{% endif %}"
    return "{% for k, v in c.function.arguments.items() %}" + argument + joint + "{% endfor %}"


def chat(calls, *, thought="", answer="{{ m.content }}", cue=""):
    """The Jinja for an assistant's calls, reasoning and answer, and for what the prompt writes of its turn."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}" + TURN + "{{ m.role + '\\n' }}"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}{% if m.reasoning_content %}" + thought + "{% endif %}"
        "{% if m.content %}" + answer + "{% endif %}{% if m.tool_calls %}" + calls + "{% endif %}{% endif %}" + END
        + "{% endfor %}{% if add_generation_prompt %}" + TURN + said("assistant\n" + cue) + "{% endif %}"
    )  # fmt: skip


@dataclass
class Speaker:
    source: str
    special: tuple = ()
    added: tuple = ()
    ends: tuple = (END,)  # of the model's own settings

    @cached_property
    def vocabulary(self):
        special = list(dict.fromkeys([TURN, END, *self.special]))
        made_up = Vocabulary.of_bytes([*special, *self.added])
        ids, pieces = list(made_up.control_tokens.values()), [*map(made_up.piece, range(len(made_up)))]
        return Vocabulary(pieces, made_up.encode, special=ids[: len(special)], added=ids[len(special) :])

    @cached_property
    def template(self):
        return ChatTemplate(self.source)

    @cached_property
    def verdicts(self):
        template, ends = self.template, [self.vocabulary.control_tokens[end] for end in self.ends]
        tools = detect_tool_parser(template, self.vocabulary, ends)
        return tools, detect_reasoning_parser(template, self.vocabulary, tools.name, ends)

    @cached_property
    def format(self):
        return OutputFormat(self.vocabulary, *(verdict.parser for verdict in self.verdicts))

    @cached_property
    def prompt(self):
        return self._build()

    def write(self, content="", reasoning="", calls=()):
        """What the template adds to the prompt for this message."""
        calls = [ToolCall(name, json.dumps(given), f"call{place}") for place, (name, given) in enumerate(calls)]
        whole = self._build(Message("assistant", content, reasoning, calls), Message("user", "Go on.")).text
        assert whole.startswith(self.prompt.text)
        return whole.removeprefix(self.prompt.text).partition(END)[0]

    def read(self, text, *, spelled=False, **options):
        parser = OutputParser(self.format, self.prompt.ids, TOOLS, **options)
        ids = list(text.encode()) if spelled else self.vocabulary.encode(text)
        return Reply.of(parser.feed(ids) + parser.finish(cut=False))

    def _build(self, *messages):
        builder = PromptBuilder(self.template, self.format, built_in_tools=self.verdicts[0].built_in_tools)
        return builder.build(Conversation([Message("user", "Edit it."), *messages], TOOLS))


class Invention:
    """Words, a style of tags, a syntax and a layout, all decided by the seed."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._pick = self._random.choice
        self._tokens = []
        self._style = self._pick([self._angles, self._bars, self._brackets, self._token_phrases, self._prefixed])
        self._blank = self._pick(["", "\n"])
        think, answer = self._style(), self._style()
        self.reasons, wraps = self._pick([False, True]), self._pick([False, False, True])
        source = chat(
            self._pick([self._json, self._name_json, self._xml, self._python])(),
            thought=self._wrapped(think, "{{ m.reasoning_content }}") if self.reasons else "",
            answer=said(answer[0]) + "{{ m.content }}" + said(answer[1]) if wraps else "{{ m.content }}",
            cue=think[0] if self.reasons and self._pick([False, True]) else "",
        )
        kind = self._pick(["special", "added", "plain"])
        self.speaker = Speaker(source, **({} if kind == "plain" else {kind: tuple(dict.fromkeys(self._tokens))}))
        self.has_tokens = kind != "plain"

    def _word(self):
        return "".join(self._random.choices(string.ascii_lowercase, k=self._random.randint(4, 8)))

    def _as_tokens(self, *tags):
        self._tokens += tags
        return tags

    def _angles(self):
        word = self._word()
        return self._as_tokens(f"<{word}>", f"</{word}>")

    def _bars(self):
        word = self._word()
        return self._as_tokens(f"<|{word}_begin|>", f"<|{word}_end|>")

    def _brackets(self):
        word = self._word().upper()
        return self._as_tokens(f"[{word}]", f"[/{word}]")

    def _token_phrases(self):
        (start, stop, then), word = self._as_tokens("<|in|>", "<|out|>", "<|then|>"), self._word()
        return start + word + then, stop + word + then

    def _prefixed(self):
        [prefix], word = self._as_tokens("§ns§"), self._word()
        return f"<{prefix}{word}>", f"</{prefix}{word}>"

    def _wrapped(self, tags, inside):
        return said(tags[0] + self._blank) + inside + said(self._blank + tags[1])

    def _in_blocks(self, call):
        """For a call that has tags of its own."""
        block = self._style()
        return self._pick(
            [
                each_call(call, self._blank),
                self._wrapped(block, each_call(call, self._blank)),
                each_call(self._wrapped(block, call), self._blank),
            ]
        )

    def _in_array(self, call):
        start, end = self._style()
        return said(start + "[") + each_call(call, ", ") + said("]" + self._pick([end, ""]))

    def _json(self):
        name = f'"{self._pick(["name", self._word()])}": "{NAME}"'
        arguments = f'"{self._pick(["arguments", "parameters", "args", self._word()])}": {ARGUMENTS}'
        label = self._pick(
            ["", '"type": "function", ', f'"{self._word()}": "{{{{ c.id }}}}", ', '"n": {{ loop.index }}, ']
        )
        call = said("{") + self._pick([f"{label}{name}, {arguments}"] * 3 + [f'"{NAME}": {ARGUMENTS}']) + said("}")
        in_one_block = self._wrapped(self._style(), each_call(call, self._pick(["\n", "; "])))
        return self._pick([self._in_array(call), in_one_block, self._in_blocks(self._wrapped(self._style(), call))])

    def _python(self):
        return self._in_array(NAME + "(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")")

    def _name_json(self):
        (start, end), (divider, _) = self._style(), self._style()
        name = self._pick([NAME, f"{self._word()}.{NAME}:{{{{ loop.index0 }}}}", "{{ c.id }}" + said(divider) + NAME])
        fenced = said("\n```json\n") + ARGUMENTS + said("\n```")
        arguments = self._pick([said(self._style()[0]) + ARGUMENTS, said("\n") + ARGUMENTS, fenced])
        return self._in_blocks(said(start) + name + arguments + said(end))

    def _xml(self):
        blank = said(self._blank)
        if self._pick([False, True]):
            call, key, value = self._style(), self._style(), self._style()
            argument = said(key[0]) + "{{ k }}" + said(key[1]) + blank + said(value[0]) + VALUE + said(value[1])
            return self._in_blocks(said(call[0]) + NAME + blank + each_argument(argument + blank) + said(call[1]))
        call, key, margin = self._word(), self._word(), said(self._pick(["", "\n"]))
        label = self._pick(["={}", ' name="{}"', f" {self._word()}='{{}}'", ":{}"])
        hint = self._pick(
            ["", ' text="{{ (v is string) | tojson }}"', " kind={{ 'string' if v is string else 'json' }}"]
        )
        argument = f"<{key}{label.format('{{ k }}')}{hint}>{margin}{VALUE}{margin}</{key}>{blank}"
        return self._in_blocks(f"<{call}{label.format(NAME)}>{blank}{each_argument(argument)}</{call}>")
