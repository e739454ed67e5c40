"""The protocol's tools, and how a conversation finds, adds and withdraws them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, field_validator

from io_processing.conversation import Tool
from ovms_py.api import limits
from ovms_py.api.fields import ByType, Callers, Function, Name, UnknownPart, is_direct
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json
from ovms_py.api.tool_search import announcement, callable_tools
from ovms_py.errors import invalid
from ovms_py.text.request import ToolChoice


class ClientTool(Function):
    type: Literal["custom"] = "custom"
    parameters: Json | None = Field(None, alias="input_schema")
    defer_loading: bool = Field(False, description="Keep it from the model until a tool_reference names it.")
    eager_input_streaming: bool | None = Field(None, description="stream_tool_arguments, for this tool alone.")
    allowed_callers: Callers = None


class AnthropicTool(RequestModel):
    """A tool that only Anthropic's servers or models know, such as web_search. It is left out."""

    type: str

    @field_validator("type")
    @classmethod
    def _is_not_openai(cls, kind: str) -> str:
        if kind == "function":
            raise ValueError("in this protocol a tool has no type, and holds its name and input_schema itself")
        return kind


AnyTool = Annotated[ClientTool | AnthropicTool, ByType()]


class ToolReference(RequestModel):
    type: Literal["tool_reference"]
    name: Name = Field(validation_alias=AliasChoices("tool_name", "name"))


class ToolDefinition(RequestModel):
    type: Literal["tool_definition"]
    definition: AnyTool


class ToolChange(RequestModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolReference | ToolDefinition | UnknownPart, ByType()]


class Toolbox:
    """The tools of one request, as they stand after the blocks read so far. Each change returns its text."""

    def __init__(self, tools: Sequence[AnyTool]) -> None:
        # Anthropic's own search is left out like its other tools, so what it would have found is listed.
        defers = not any(tool.type.startswith("tool_search_tool") for tool in tools)
        own = [tool for tool in tools if isinstance(tool, ClientTool)]
        self._tools = {tool.name: replace(tool.tool(), deferred=defers and tool.defer_loading) for tool in own}
        self._found: set[str] = set()
        self._withdrawn: set[str] = set()
        self._indirect = {tool.name for tool in own if not is_direct(tool.allowed_callers)}

    @property
    def withheld(self) -> set[str]:
        return self._withdrawn | self._indirect

    def find(self, name: str) -> str:
        """A tool is described once only, or a small request could make a vast prompt."""
        if name not in self._tools or name in self._withdrawn or name in self._indirect:
            return _unavailable(name)
        is_news = self._tools[name].deferred and name not in self._found
        self._found.add(name)
        return announcement(self._tools[name]) if is_news else f"You can call the tool {name}."

    def change(self, block: ToolChange) -> str:
        """Only an addition brings back a tool that was withdrawn. A search that finds it does not."""
        match block.type, block.tool:
            case "tool_removal", ToolReference(name=name) | ToolDefinition(definition=ClientTool(name=name)):
                self._withdrawn.add(name)
                return _unavailable(name)
            case _, ToolReference(name=name):
                self._withdrawn.discard(name)
                return self.find(name)
            case _, ToolDefinition(definition=ClientTool() as tool):
                self._tools[tool.name] = replace(tool.tool(), deferred=True)
                for names in (self._found, self._withdrawn, self._indirect):
                    names.discard(tool.name)
                if not is_direct(tool.allowed_callers):
                    self._indirect.add(tool.name)
                if len(self._tools) > limits.TOOLS:
                    raise invalid("tools", f"there are more than {limits.TOOLS}, with those that messages add")
                return self.find(tool.name)
        return ""

    def functions(self, choice: ToolChoice) -> list[Tool]:
        withheld = self.withheld
        return callable_tools([tool for name, tool in self._tools.items() if name not in withheld], self._found, choice)


def eager_streaming(tools: Sequence[AnyTool]) -> dict[str, bool]:
    """For each tool that says so, whether its input is streamed in pieces."""
    own = (tool for tool in tools if isinstance(tool, ClientTool))
    return {tool.name: tool.eager_input_streaming for tool in own if tool.eager_input_streaming is not None}


def _unavailable(name: str) -> str:
    return f"The tool {name} is not available."
