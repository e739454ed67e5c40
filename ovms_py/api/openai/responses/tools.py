"""The protocol's kinds of tool, as the plain functions that a model knows, and back."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from io_processing.conversation import Tool, ToolCall
from io_processing.vocabulary import well_formed
from ovms_py.api import limits
from ovms_py.api.fields import ByType, Function, Items, Name
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json
from ovms_py.errors import invalid

_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Flat(RequestModel):
    """OVMS also takes a tool, or the choice of one, nested under `function` as a chat request writes it."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, data: Any) -> Any:
        nested = data.get("function") if isinstance(data, dict) else None
        return nested if isinstance(nested, dict) else data


class FunctionTool(Flat, Function):
    type: Literal["function"] = "function"


class CustomFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(RequestModel):
    """Takes free text. The model sees a function with the one parameter `input`."""

    type: Literal["custom"]
    name: Name
    description: str = ""
    format: CustomFormat = CustomFormat()


class HostedTool(RequestModel):
    """A tool that OpenAI's own servers run, such as web_search. It is left out."""

    type: str


class Namespace(RequestModel):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool | HostedTool, ByType()]] = Field(max_length=limits.TOOLS)


AnyTool = Annotated[FunctionTool | CustomTool | Namespace | HostedTool, ByType()]


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class Toolbox:
    """The tools of one request, under the names that the model sees."""

    def __init__(self, tools: Sequence[AnyTool]) -> None:
        self._tools = [tool for tool in tools if not isinstance(tool, HostedTool)]
        self._by_name: dict[str, tuple[Namespace | None, FunctionTool | CustomTool]] = {}
        for namespace, tool in self._members():
            name = flat_name(namespace.name if namespace else None, tool.name)
            if name in self._by_name:
                raise invalid("tools", f"two tools would be called {name!r}")
            self._by_name[name] = namespace, tool
            if len(self._by_name) > limits.TOOLS:
                raise invalid("tools", f"there are more than {limits.TOOLS}, with those in namespaces")

    def functions(self) -> list[Tool]:
        """A namespace's description goes to its first tool only, or a long one would be multiplied."""
        functions, previous = [], None
        for name, (namespace, tool) in self._by_name.items():
            functions.append(_function(name, namespace if namespace is not previous else None, tool))
            previous = namespace
        return functions

    def offered(self) -> list[Json]:
        """The tools that were not left out, as a response repeats them."""
        offered = [tool.model_dump(exclude_none=True) for tool in self._tools]
        for tool in offered:
            if "tools" in tool:
                tool["tools"] = [member for member in tool["tools"] if "name" in member]
        return offered

    def item(self, call: ToolCall) -> Json:
        """A call in the shape of its tool. One to a tool that nobody listed is passed on as a function's."""
        namespace, tool = self._by_name.get(call.name, (None, None))
        item = {"call_id": call.id, "name": tool.name if tool else call.name}
        if namespace:
            item["namespace"] = namespace.name
        if isinstance(tool, CustomTool):
            return {"type": "custom_tool_call", **item, "input": _custom_input(call.arguments)}
        return {"type": "function_call", **item, "arguments": call.arguments}

    def _members(self) -> Iterator[tuple[Namespace | None, FunctionTool | CustomTool]]:
        for tool in self._tools:
            if isinstance(tool, Namespace):
                yield from ((tool, member) for member in tool.tools if not isinstance(member, HostedTool))
            else:
                yield None, tool


def _function(name: str, namespace: Namespace | None, tool: FunctionTool | CustomTool) -> Tool:
    about = [namespace.description if namespace else "", tool.description]
    if isinstance(tool, FunctionTool):
        return replace(tool.tool(), name=name, description="\n".join(filter(None, about)))
    if tool.format.definition:
        about.append(f"The input must match this {tool.format.syntax or 'formal'} grammar:\n{tool.format.definition}")
    return Tool(name, "\n".join(filter(None, about)), _CUSTOM_PARAMETERS)


def _custom_input(arguments: str) -> str:
    """The only string among the arguments, whatever the model called it. Failing that, all that it wrote."""
    try:
        values = list(json.loads(arguments).values())
    except (ValueError, RecursionError):  # valid JSON can still be too long a number, or too deep, for Python
        return arguments
    return well_formed(values[0]) if len(values) == 1 and isinstance(values[0], str) else arguments
