"""Which chat templates a model uses, compiled."""

import re
from collections.abc import Mapping

import jinja2

from io_processing.formats import find_family
from io_processing.prompt import ChatTemplate, PromptError
from io_processing.prompt.probe import probe
from io_processing.prompt.template import packaged
from ovms_py.errors import SetupError
from ovms_py.model_files.text import read_text
from ovms_py.processor.description import Description, TemplateText
from ovms_py.settings import ModelSettings

_NEMOTRON = "nemotron_nano_v2"


class _NotForChat(SetupError):
    """The template wants more than a user's words, as one for translation or speech does."""


def template_texts(settings: ModelSettings, described: Description) -> dict[str, TemplateText]:
    """Either both the default template and the one for tools, or neither."""
    found = described.templates
    if settings.chat_template:
        found = {"default": TemplateText(read_text(settings.chat_template), str(settings.chat_template))}
    elif not found and _is_nemotron(settings, described):
        found = {"default": TemplateText(packaged(_NEMOTRON), f"built in, for {_NEMOTRON}")}
    if not found:
        return {}
    default = found.get("default") or found.get("tool_use") or next(iter(found.values()))
    return {"default": default, "tool_use": found.get("tool_use", default)}


def _is_nemotron(settings: ModelSettings, described: Description) -> bool:
    family = find_family(_NEMOTRON)
    ends = {described.special_tokens.get("eos_token"), *map(described.tokenizer.vocabulary.text, described.end_tokens)}
    return settings.tool_parser in (family.name, *family.aliases) or not ends.isdisjoint(family.end_tokens)


def compile_templates(
    texts: Mapping[str, TemplateText], described: Description, *, is_given: bool
) -> tuple[dict[str, ChatTemplate], str]:
    """By use, and why there are none. A model's own template need not be for chat, but one that is given must be."""
    try:
        compiled = {text: _compile(text, described) for text in dict.fromkeys(texts.values())}
    except _NotForChat as error:
        if is_given:
            raise
        return {}, f"of {error}"
    return {use: compiled[text] for use, text in texts.items()}, "it has no chat template"


def _compile(text: TemplateText, described: Description) -> ChatTemplate:
    if not text.text.strip():
        raise SetupError(f"{text.origin}: the chat template is empty")
    try:
        template = ChatTemplate(text.text, described.special_tokens)
        probe(template)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"{text.origin}, line {error.lineno} of the chat template: {error.message}") from error
    except PromptError as error:
        cause = error.__cause__ or error
        kind = _NotForChat if _is_deliberate(cause, text.text) else SetupError
        raise kind(
            f"{text.origin}: the chat template cannot render a user's message: {str(cause).rstrip('.')}"
        ) from error
    return template


def _is_deliberate(fault: BaseException, source: str) -> bool:
    """It refuses in its own words, or calls a function of another program. Anything else is a slip in the file."""
    missing = re.fullmatch(r"'(\w+)' is undefined", str(fault))
    return f"{missing[1]}(" in source if missing else type(fault) is jinja2.TemplateError
