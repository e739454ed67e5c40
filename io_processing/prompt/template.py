"""Chat templates, run in the same Jinja sandbox that transformers gives them."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from importlib.resources import files
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment

from io_processing.conversation import JsonObject


class PromptError(ValueError):
    """A conversation cannot be made into a prompt. `field` is the part of a chat request at fault."""

    def __init__(self, message: str, field: str = "messages") -> None:
        super().__init__(message)
        self.field = field


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to pass its body on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(layout: str) -> str:
    return datetime.now().strftime(layout)


_FUNCTIONS = {"raise_exception": _refuse, "strftime_now": _format_now, "from_json": json.loads}


def _sandbox(kind: type[SandboxedEnvironment]) -> SandboxedEnvironment:
    sandbox = kind(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters.update(tojson=_to_json, from_json=json.loads)
    sandbox.globals.update(_FUNCTIONS)
    return sandbox


SANDBOX = _sandbox(ImmutableSandboxedEnvironment)
_MUTABLE_SANDBOX = _sandbox(SandboxedEnvironment)


def packaged(name: str) -> str:
    """The source of a template that ships beside this module."""
    return files(__package__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")


class ChatTemplate:
    """`special_tokens` holds `bos_token` and its like. Bad syntax raises `jinja2.TemplateSyntaxError`."""

    def __init__(self, source: str, special_tokens: Mapping[str, str] | None = None) -> None:
        self.source = source
        self._special_tokens = dict(special_tokens or {})
        # Templates made for llama.cpp grow lists, which transformers forbids. They get a copy of all that they see.
        self._grows_lists = ".append(" in source
        self._template = (_MUTABLE_SANDBOX if self._grows_lists else SANDBOX).from_string(source)
        # Templates older than the variable `tools` take JSON text, and the date.
        self._takes_functions = {"functions", "tools"}.intersection(re.findall(r"\w+", source)) == {"functions"}
        self.reserved_names = frozenset(
            {"messages", "tools", "chat_template", "bos_token", "eos_token", *self._special_tokens, *SANDBOX.globals}
        )

    def quotes(self, word: str) -> bool:
        """Whether `word` stands in the source as a whole string, as it does where the template tests for it."""
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    def render(self, messages: Sequence[JsonObject], tools: Sequence[JsonObject] | None, variables: JsonObject) -> str:
        defaults: dict[str, Any] = {"documents": None, "add_generation_prompt": True}
        if self._takes_functions:
            defaults |= {"functions": _to_json(tools or [], indent=4), "datetime": _format_now("%b %d %Y")}
        context = {**defaults, **variables, **self._special_tokens, "messages": messages, "tools": tools}
        try:
            return self._template.render(deepcopy(context) if self._grows_lists else context)
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            raise PromptError(f"the model's chat template refuses this conversation: {error}") from error
