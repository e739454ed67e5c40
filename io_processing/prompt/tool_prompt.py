"""Tools, calls and results as plain message text, for templates that cannot write them."""

from collections.abc import Sequence
from typing import Any

from io_processing.conversation import JsonObject, Message, ToolCall
from io_processing.formats import Family
from io_processing.prompt.calls import WRITABLE, write_calls
from io_processing.prompt.template import SANDBOX, packaged
from io_processing.syntaxes import Channels, JsonEnvelope
from io_processing.syntaxes.base import Syntax

_WORDS: Any = SANDBOX.from_string(packaged("tool_prompt")).module
_EXAMPLE = ToolCall("function_name", '{"parameter_1": "value_1", "parameter_2": "value_2"}')

# The hermes3 parser reads this too, and unlike a block for each call it has a way of saying "no call".
_TAGGED_ARRAY = JsonEnvelope(start="<tool_call>", end="</tool_call>", array=True, separator=", ")


class ToolPrompt:
    """Speaks the format of `family`. Without one, or for a third party's own syntax, an array in <tool_call> tags."""

    def __init__(self, family: Family | None = None, *, template_lists_tools: bool = False) -> None:
        self._syntax: Syntax | Channels = _TAGGED_ARRAY
        # Past calls must look like the example that the model was shown, be it ours or the template's.
        if family and isinstance(family.syntax, WRITABLE) and (family.name != "hermes3" or template_lists_tools):
            self._syntax = family.syntax

    def instructions(self, system: str, tools: Sequence[JsonObject]) -> str:
        example = None if self._syntax is _TAGGED_ARRAY else self.calls([_EXAMPLE])
        return str(_WORDS.instructions(system, tools, example))

    def calls(self, calls: Sequence[ToolCall]) -> str:
        return write_calls(self._syntax, calls)

    def results(self, results: Sequence[Message]) -> str:
        return str(_WORDS.results(results))
