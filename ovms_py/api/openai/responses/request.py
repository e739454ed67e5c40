"""A request of the Responses API."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, field_validator

from io_processing.conversation import Message
from ovms_py.api import limits
from ovms_py.api.fields import (
    ByType,
    ConversationRequest,
    Items,
    Name,
    TokenLimit,
    excluded_tools,
    refuse,
    with_tools,
)
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json
from ovms_py.api.logprobs import LogprobFields
from ovms_py.api.openai.responses.items import Item
from ovms_py.api.openai.responses.tools import SEARCH, AnyTool, Flat, HostedTool, Toolbox, flat_name
from ovms_py.api.thinking import Effort, ThinkingOptions
from ovms_py.api.tool_search import callable_tools
from ovms_py.errors import invalid
from ovms_py.text.request import NamedTool, Request, ToolChoice


class NamedChoice(Flat):
    type: Literal["function", "custom"] = "function"
    name: Name
    namespace: str | None = None


class NamespaceChoice(RequestModel):
    type: Literal["namespace"]
    name: Name


class AllowedChoice(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[NamedChoice | NamespaceChoice | HostedTool, ByType()]]

    def names(self, toolbox: Toolbox) -> list[str]:
        names = [flat_name(each.namespace, each.name) for each in self.tools if isinstance(each, NamedChoice)]
        names += toolbox.names_in({each.name for each in self.tools if isinstance(each, NamespaceChoice)})
        if any(each.type == SEARCH for each in self.tools):
            names += [tool.name for tool in toolbox.functions() if tool.name == SEARCH]
        return names


class ReasoningOptions(ThinkingOptions):
    effort: Effort | None = None

    @field_validator("effort", mode="before")
    @classmethod
    def _disabled_is_absent(cls, effort: object) -> object:
        """Codex's word for setting no level."""
        return None if effort == "disabled" else effort


class ResponsesRequest(LogprobFields, ConversationRequest):
    input: str | Annotated[Items[Item], Field(max_length=limits.MESSAGES)] = Field([])
    instructions: str | None = Field(None, description="A system message, which the next response does not inherit.")
    previous_response_id: str | None = None
    store: bool = True
    tools: Items[AnyTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | AllowedChoice = "auto"
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: TokenLimit = None
    metadata: dict[str, str] = Field({})
    include: Items[str] = Field([])
    n: Literal[1] = 1

    background: Annotated[None, refuse("a response lasts only as long as its request")] = None
    conversation_id: Annotated[None, refuse("use previous_response_id")] = Field(None, alias="conversation")
    prompt: Annotated[None, refuse("this server stores no prompts; use instructions and input")] = None

    @property
    def wants_logprobs(self) -> bool:
        return super().wants_logprobs or "message.output_text.logprobs" in self.include

    def translate(self, history: Sequence[Message], toolbox: Toolbox) -> Request:
        """`history` holds the input too."""
        messages = [Message("system", self.instructions), *history] if self.instructions else history
        if not messages:
            raise invalid("input", "there is nothing to respond to")
        if len(messages) > limits.MESSAGES:
            raise invalid("input", f"the conversation has grown past {limits.MESSAGES} messages")
        tools, withheld = toolbox.functions(), toolbox.indirect()
        choice: ToolChoice
        match self.tool_choice:
            case NamedChoice(name=name, namespace=namespace):
                choice = NamedTool(flat_name(namespace, name))
            case AllowedChoice(mode=choice) as allowed:
                withheld |= excluded_tools(allowed.names(toolbox), tools)
            case _:
                choice = self.tool_choice
        tools = callable_tools([tool for tool in tools if tool.name not in withheld], toolbox.found, choice)
        conversation = self.conversation(messages, self.thinking_variables(self.reasoning.effort))
        limit = self.max_output_tokens or self.max_tokens
        request = self.request(
            conversation, max_tokens=limit, logprobs=self.wants_logprobs, top_logprobs=self.top_logprobs
        )
        request = replace(request, unchecked_tools=toolbox.custom())
        return with_tools(request, tools, choice, withheld | toolbox.short_names(withheld))

    def repeated(self) -> Json:
        """The settings that a response repeats, but for the tools."""
        names = {
            "instructions",
            "previous_response_id",
            "parallel_tool_calls",
            "max_output_tokens",
            "temperature",
            "top_p",
            "top_logprobs",
        }
        settings = self.model_dump(include=names | {"text", "metadata"}) | {
            "reasoning": {"effort": self.reasoning.effort}
        }
        return settings | self.model_dump(include={"tool_choice"}, exclude_none=True) | {"truncation": "disabled"}
