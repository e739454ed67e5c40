"""Keep client text from becoming control tokens.

A rendered prompt no longer shows who wrote what, and a look-alike may form only there: from two pieces that the
template joins, or around something that it deletes. So the conversation is rendered a second time, with stand-ins
for the characters that tokens begin and end with. A token that is still there is the template's own.
"""

import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from io_processing.conversation import Conversation, Message, Tool, ToolCall
from io_processing.prompt.template import ChatTemplate, PromptError
from io_processing.vocabulary import Vocabulary

_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_RARE_LETTERS = 0x20000  # caseless and printable, so that `upper`, `repr` and `tojson` leave them alone


class Guard:
    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate) -> None:
        self._vocabulary = vocabulary
        tokens = [token.strip() for token in vocabulary.control_tokens if token.strip()]
        self._brackets = {end for token in tokens for end in (token[0], token[-1]) if not end.isalnum()}
        self._bare_tokens = [token for token in tokens if token[0].isalnum() and token[-1].isalnum()]
        # A template may put its own brackets around a name or a key. A word that it tests for must stay readable.
        self._insides = {inside.lower() for token in tokens for inside in _insides(token)}
        self._is_keyword = template.quotes

    def separate(self, conversation: Conversation, render: Callable[[Conversation], str]) -> list[str]:
        """The prompt, split at the template's own control tokens. Without a look-alike, it is the plain rendering."""
        try:
            text: str | None = render(conversation)
        except PromptError:
            text = None  # some templates refuse a look-alike, but accept its stand-in
        plain = [] if text is None else self._vocabulary.split(text)
        stand_ins = _StandIns(text or repr(conversation))
        masked = _rewrite(conversation, lambda piece: self._mask(piece, stand_ins))
        if plain and not stand_ins:
            return plain
        parts = self._vocabulary.split(render(masked))
        if plain and plain[1::2] == parts[1::2]:
            return plain
        parts[::2] = map(stand_ins.restore, parts[::2])
        return parts

    def _mask(self, text: str, stand_ins: "_StandIns") -> str:
        word = text.strip()
        if word.lower() in self._insides and not self._is_keyword(word):
            text = text.replace(word[0], stand_ins[word[0]], 1)
        for token in self._bare_tokens:
            if token in text:
                text = text.replace(token, stand_ins[token[0]] + token[1:])
        for bracket in self._brackets:
            if bracket in text:
                text = text.replace(bracket, stand_ins[bracket])
        return text


def _insides(token: str) -> Iterator[str]:
    """For `<|end|>`: `end`, `|end|`, `end|>` and so on."""
    if core := re.search(r"[^\W_](.*[^\W_])?", token):
        for start in range(core.start() + 1):
            yield from (token[start:end] for end in range(core.end(), len(token) + 1))


class _StandIns(dict[str, str]):
    """For each character asked about, one that `text` does not hold."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._spare = self._absent_from(text)

    @staticmethod
    def _absent_from(text: str) -> Iterator[str]:
        used = set() if text.isascii() else set(text)
        for letter in map(chr, range(_RARE_LETTERS, sys.maxunicode)):
            if letter.isprintable() and letter not in used:
                yield letter
        raise PromptError("the conversation uses too many distinct characters")

    def __missing__(self, character: str) -> str:
        return self.setdefault(character, next(self._spare))

    def restore(self, text: str) -> str:
        for character, stand_in in self.items():
            escaped = json.dumps(stand_in)[1:-1]
            text = text.replace(stand_in, character).replace(escaped, character)
        return text


def _rewrite(conversation: Conversation, change: Callable[[str], str]) -> Conversation:
    """Apply `change` to every string that a client supplied."""

    def in_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {in_value(key): in_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(in_value, value))
        return change(value) if isinstance(value, str) else value

    def in_literal(literal: re.Match[str]) -> str:
        value = json.loads(literal[0])  # an escape such as \u003c can hide a bracket
        return literal[0] if (changed := change(value)) == value else json.dumps(changed, ensure_ascii=False)

    def in_call(call: ToolCall) -> ToolCall:
        return ToolCall(change(call.name), _JSON_STRING.sub(in_literal, call.arguments), change(call.id))

    def in_message(message: Message) -> Message:
        texts = {field: change(getattr(message, field)) for field in ("content", "reasoning", "tool_call_id", "name")}
        return Message(message.role, tool_calls=list(map(in_call, message.tool_calls)), images=(), **texts)

    def in_tool(tool: Tool) -> Tool:
        name, description = change(tool.name), change(tool.description)
        return replace(tool, name=name, description=description, parameters=in_value(tool.parameters))

    return replace(
        conversation,
        messages=list(map(in_message, conversation.messages)),
        tools=list(map(in_tool, conversation.tools)),
        template_variables={name: in_value(value) for name, value in conversation.template_variables.items()},
    )
