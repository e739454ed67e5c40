"""A request of the Responses API."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator

from io_processing.conversation import Message
from ovms_py.api import limits
from ovms_py.api.fields import (
    ByType,
    ConversationRequest,
    Items,
    TokenLimit,
    excluded_tools,
    refuse,
    with_tools,
)
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json
from ovms_py.api.logprobs import LogprobFields
from ovms_py.api.openai.responses import compaction
from ovms_py.api.openai.responses.items import CompactionTrigger, History, Item
from ovms_py.api.openai.responses.tools import AnyTool, NamedReference, Reference, Toolbox, TypeReference
from ovms_py.api.thinking import Effort, ThinkingOptions
from ovms_py.api.tool_search import callable_tools
from ovms_py.errors import invalid
from ovms_py.text.request import NamedTool, Request, ToolChoice


class AllowedChoice(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Reference]


ObjectChoice = Annotated[NamedReference | AllowedChoice | TypeReference, ByType()]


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
    tool_choice: Literal["auto", "none", "required"] | ObjectChoice = "auto"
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

    @property
    def compacts(self) -> bool:
        return isinstance(self.input, list) and any(isinstance(item, CompactionTrigger) for item in self.input[-1:])

    def updated_by(self, history: History) -> Self:
        """With the settings that the conversation has changed."""
        changes: dict[str, object] = {}
        for update in history.updates:
            if update.reasoning.effort:
                changes["reasoning"] = self.reasoning.model_copy(update={"effort": update.reasoning.effort})
            if update.text:
                changes |= {"text": update.text, "response_format": None}
        return self.model_copy(update=changes)

    def translate(self, history: Sequence[Message], toolbox: Toolbox) -> Request:
        """`history` holds the input too."""
        messages = [Message("system", self.instructions), *history] if self.instructions else history
        if not messages:
            raise invalid("input", "there is nothing to respond to")
        if len(messages) > limits.MESSAGES:
            raise invalid("input", f"the conversation has grown past {limits.MESSAGES} messages")
        if self.compacts:
            return replace(self._request([compaction.question(messages)]), response_format=None, tool_choice="none")
        tools, withheld = toolbox.functions(), toolbox.withheld()
        choice: ToolChoice
        match self.tool_choice:
            case AllowedChoice(mode=choice, tools=allowed):
                withheld |= excluded_tools(toolbox.names_of(allowed), tools)
            case NamedReference() | TypeReference():
                if not (names := toolbox.names_of([self.tool_choice])):
                    problem = f"the model has no tool of the type {self.tool_choice.type!r}. Hosted tools are left out"
                    raise invalid("tool_choice.type", problem)
                choice = NamedTool(names[0])
            case _:
                choice = self.tool_choice
        tools = callable_tools([tool for tool in tools if tool.name not in withheld], toolbox.found, choice)
        request = replace(
            self._request(messages),
            unchecked_tools=toolbox.custom(),
            stream_arguments_by_tool=dict.fromkeys(toolbox.built_in(), False),  # their items can only be sent whole
        )
        return with_tools(request, tools, choice, withheld | toolbox.short_names(withheld))

    def _request(self, messages: Sequence[Message]) -> Request:
        conversation = self.conversation(messages, self.thinking_variables(self.reasoning.effort))
        limit = self.max_output_tokens or self.max_tokens
        return self.request(
            conversation, max_tokens=limit, logprobs=self.wants_logprobs, top_logprobs=self.top_logprobs
        )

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
