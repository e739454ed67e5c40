"""Tools, calls and results as plain message text, for templates that cannot write them."""

from collections.abc import Sequence
from typing import Any

from io_processing.conversation import JsonObject, ToolCall
from io_processing.formats import Family
from io_processing.prompt.template import SANDBOX, packaged
from io_processing.syntaxes import Channels, JsonEnvelope
from io_processing.syntaxes.base import Syntax

WORDS: Any = SANDBOX.from_string(packaged("tool_prompt")).module
_EXAMPLE = ToolCall("function_name", '{"parameter_1": "value_1", "parameter_2": "value_2"}')

# The hermes3 parser reads this too, and unlike a block for each call it has a way of saying "no call".
TAGGED_ARRAY = JsonEnvelope(start="<tool_call>", end="</tool_call>", array=True, separator=", ")


def shown_syntax(family: Family | None, *, template_lists_tools: bool) -> Syntax | Channels:
    """Past calls must look like the example that the model was shown, be it ours or the template's."""
    if not family or (family.name == "hermes3" and not template_lists_tools):
        return TAGGED_ARRAY
    try:
        family.syntax.write([_EXAMPLE])
    except NotImplementedError:  # a third party's syntax need not have a writer
        return TAGGED_ARRAY
    return family.syntax


def instructions(system: str, tools: Sequence[JsonObject], syntax: Syntax | Channels) -> str:
    return str(WORDS.instructions(system, tools, None if syntax is TAGGED_ARRAY else syntax.write([_EXAMPLE])))
