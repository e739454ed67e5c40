"""The protocol's kinds of tool, as the plain functions that a model knows, and back."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from io_processing.conversation import Tool, ToolCall
from io_processing.vocabulary import well_formed
from ovms_py.api import limits
from ovms_py.api.fields import ByType, Callers, Function, Items, Name, is_direct
from ovms_py.api.http.body import RequestModel, decode
from ovms_py.api.http.wire import Json
from ovms_py.api.openai.responses.built_in import BuiltInTool, function_name
from ovms_py.api.tool_search import announcement
from ovms_py.errors import InvalidRequest, invalid

SEARCH = "tool_search"  # the name under which the model knows the client's search
_SEARCH_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}

Deferral = Annotated[bool | None, Field(description="Keep it from the model until a tool_search_output holds it.")]


class Flat(RequestModel):
    """OVMS also takes a tool, or the choice of one, nested under `function` as a chat request writes it."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, data: Any) -> Any:
        nested = data.get("function") if isinstance(data, dict) else None
        return data | nested if isinstance(nested, dict) else data


class FunctionTool(Flat, Function):
    type: Literal["function"] = "function"
    defer_loading: Deferral = None
    allowed_callers: Callers = None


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
    defer_loading: Deferral = None
    allowed_callers: Callers = None


class SearchTool(RequestModel):
    """Finds deferred tools. If the client does not run it, it is left out and no tool is deferred."""

    name: ClassVar[str] = SEARCH
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str = "Search for more tools."
    parameters: Json | None = None


class HostedTool(RequestModel):
    """A tool that OpenAI's own servers run, such as web_search. It is left out."""

    type: str


class Namespace(RequestModel):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool | HostedTool, ByType()]] = Field(max_length=limits.TOOLS)


OneTool = FunctionTool | CustomTool | SearchTool | BuiltInTool
AnyTool = Annotated[OneTool | Namespace | HostedTool, ByType()]
_Member = tuple[Namespace | None, OneTool]


class NamedReference(Flat):
    type: Literal["function", "custom"] = "function"
    name: Name
    namespace: str | None = None


class NamespaceReference(RequestModel):
    type: Literal["namespace"]
    name: Name


class TypeReference(RequestModel):
    """To a tool that has no name of its own, such as shell."""

    type: str


Reference = Annotated[NamedReference | NamespaceReference | TypeReference, ByType()]


class Definition(RequestModel):
    definition: AnyTool


class Restoration(RequestModel):
    reference: Reference


class ToolUpdate(RequestModel):
    add: Items[Definition | Restoration] = Field([], max_length=limits.TOOLS)
    remove: Items[Reference] = Field([], max_length=limits.TOOLS)
    replace: Items[Definition | Restoration] | None = Field(None, max_length=limits.TOOLS)

    def definitions(self) -> list[AnyTool]:
        return [entry.definition for entry in self.replace or self.add if isinstance(entry, Definition)]

    def restored(self) -> list[Reference]:
        return [entry.reference for entry in self.replace or self.add if isinstance(entry, Restoration)]


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class Toolbox:
    """The tools of one request, under the names that the model sees.

    Besides its own, there are those that its input `added` to the list, and those `found` in the conversation.
    The input's `updates` define more, and turn any of them off and on.
    """

    def __init__(
        self,
        tools: Sequence[AnyTool],
        added: Sequence[AnyTool] = (),
        found: Sequence[AnyTool] = (),
        updates: Sequence[ToolUpdate] = (),
    ) -> None:
        self._tools = [tool for tool in tools if not _is_hosted(tool)]
        self._by_name: dict[str, _Member] = {}
        for name, member in _members(tools):
            if name in self._by_name:
                raise invalid("tools", f"two tools would be called {name!r}")
            self._by_name[name] = member
        self._by_name |= _members(added)
        self._by_name |= _members([tool for update in updates for tool in update.definitions()])
        can_search = any(isinstance(tool, SearchTool) for _, tool in self._by_name.values())
        self._listed = {name for name, (_, tool) in self._by_name.items() if not (can_search and _is_deferred(tool))}
        self.found = {name: member for name, member in _members(found) if name not in self._listed}
        self._by_name |= self.found
        if len(self._by_name) > limits.TOOLS:
            raise invalid("tools", f"there are more than {limits.TOOLS}, with those in namespaces and in the input")
        self._removed: set[str] = set()
        for update in updates:
            self._apply(update)

    def _apply(self, update: ToolUpdate) -> None:
        self._removed.update(self.names_of(update.remove) if update.replace is None else self._by_name)
        self._removed -= {*self.names_of(update.restored()), *dict(_members(update.definitions()))}

    def functions(self) -> list[Tool]:
        """A namespace's description goes to its first listed tool only, or a long one would be multiplied."""
        functions = []
        introduced: set[tuple[int, bool]] = set()
        for name, (namespace, tool) in self._by_name.items():
            deferred = name not in self._listed
            function = _function(name, None if (id(namespace), deferred) in introduced else namespace, tool)
            functions.append(replace(function, deferred=deferred))
            introduced.add((id(namespace), deferred))
        return functions

    def names_of(self, references: Sequence[Reference]) -> list[str]:
        """A tool that is referred to by name need not exist. One that is left out has no name."""
        names = [flat_name(each.namespace, each.name) for each in references if isinstance(each, NamedReference)]
        namespaces = {each.name for each in references if isinstance(each, NamespaceReference)}
        types = {function_name(each.type) for each in references if isinstance(each, TypeReference)}
        return names + [
            name
            for name, (namespace, tool) in self._by_name.items()
            if (namespace.name in namespaces if namespace else function_name(tool.type) in types)
        ]

    def withheld(self) -> set[str]:
        """The tools that were removed, or that the model itself may not call."""
        own = ((name, tool) for name, (_, tool) in self._by_name.items() if not isinstance(tool, SearchTool))
        return self._removed.intersection(self._by_name) | {
            name for name, tool in own if not is_direct(tool.allowed_callers)
        }

    def built_in(self) -> set[str]:
        return {name for name, (_, tool) in self._by_name.items() if isinstance(tool, BuiltInTool)}

    def custom(self) -> set[str]:
        """The tools that take free text, which any arguments can become."""
        return {name for name, (_, tool) in self._by_name.items() if isinstance(tool, CustomTool)}

    def short_names(self, names: Iterable[str]) -> set[str]:
        """Without their namespace, where no other tool is called so. A client may run a call by that name alone."""
        return {self._by_name[name][1].name for name in names} - self._by_name.keys()

    def announcements(self) -> str:
        return "\n".join(map(announcement, self.functions()))

    def offered(self) -> list[Json]:
        """The tools that were not left out, as a response repeats them."""
        offered = [tool.model_dump(exclude_none=True) for tool in self._tools]
        for tool in offered:
            if "tools" in tool:
                tool["tools"] = [member for member in tool["tools"] if "name" in member]
        return offered

    def item(self, call: ToolCall) -> Json:
        """A call in the shape of its tool. One that no listed tool can take is passed on as a function's."""
        namespace, tool = self._by_name.get(call.name, (None, None))
        if isinstance(tool, SearchTool):
            arguments = _search_arguments(call.arguments)
            return {"type": "tool_search_call", "call_id": call.id, "execution": "client", "arguments": arguments}
        if isinstance(tool, BuiltInTool) and (typed := tool.item(call)):
            return typed
        item = {"call_id": call.id, "name": tool.name if tool else call.name}
        if namespace:
            item["namespace"] = namespace.name
        if isinstance(tool, CustomTool):
            return {"type": "custom_tool_call", **item, "input": _custom_input(call.arguments)}
        return {"type": "function_call", **item, "arguments": call.arguments}


def _is_hosted(tool: AnyTool) -> bool:
    if isinstance(tool, BuiltInTool):
        return tool.is_hosted
    return isinstance(tool, HostedTool) or (isinstance(tool, SearchTool) and tool.execution == "server")


def _is_deferred(tool: OneTool) -> bool:
    return isinstance(tool, FunctionTool | CustomTool) and bool(tool.defer_loading)


def _members(tools: Sequence[AnyTool]) -> Iterator[tuple[str, _Member]]:
    for tool in tools:
        namespace = tool if isinstance(tool, Namespace) else None
        for member in namespace.tools if namespace else [tool]:
            if isinstance(member, OneTool) and not _is_hosted(member):
                yield flat_name(namespace.name if namespace else None, member.name), (namespace, member)


def _function(name: str, namespace: Namespace | None, tool: OneTool) -> Tool:
    if isinstance(tool, SearchTool):
        return Tool(name, tool.description, tool.parameters or _SEARCH_PARAMETERS)
    if isinstance(tool, BuiltInTool):
        return tool.tool()
    about = [namespace.description if namespace else "", tool.description]
    if isinstance(tool, FunctionTool):
        return replace(tool.tool(), name=name, description="\n".join(filter(None, about)))
    if tool.format.definition:
        about.append(f"The input must match this {tool.format.syntax or 'formal'} grammar:\n{tool.format.definition}")
    # A Lark grammar is only shown. As a pattern it would bar `<` from Codex's patches in the XML syntaxes.
    is_enforced = tool.format.syntax == "regex" and bool(tool.format.definition)
    text = {"type": "string"} | ({"pattern": f"^(?:{tool.format.definition})$"} if is_enforced else {})
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return Tool(name, "\n".join(filter(None, about)), parameters, strict=is_enforced)


def _search_arguments(arguments: str) -> Any:
    """This item holds them as an object. What could not be sent as one stays text."""
    try:
        return decode(arguments.encode())
    except InvalidRequest:
        return arguments


def _custom_input(arguments: str) -> str:
    """The only string among the arguments, whatever the model called it. Failing that, all that it wrote."""
    try:
        values = list(json.loads(arguments).values())
    except (ValueError, RecursionError):  # valid JSON can still be too long a number, or too deep, for Python
        return arguments
    return well_formed(values[0]) if len(values) == 1 and isinstance(values[0], str) else arguments
