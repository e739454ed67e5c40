"""A request of the Messages API."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from io_processing.conversation import Conversation, Message, Role, ToolCall
from ovms_py.api import limits
from ovms_py.api.fields import (
    ByType,
    ConversationRequest,
    Effort,
    Function,
    Items,
    Stops,
    Text,
    TextPart,
    assistant_turn,
    check_tool_choice,
    joined,
    refuse,
    thinking_variables,
)
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json
from ovms_py.errors import invalid
from ovms_py.text.request import NamedTool, Request, ToolChoice


class ThinkingBlock(RequestModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(RequestModel):
    type: Literal["tool_use"]
    id: str = ""
    name: str
    input: Json = Field({})


class ToolResultBlock(RequestModel):
    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: Text = ""
    is_error: bool = Field(False, description="Chat templates have no such flag, so the text gets 'Error: ' before it.")


class HostedBlock(RequestModel):
    """The trace of a tool that Anthropic's own servers ran. It is left out, as such tools are."""

    type: Literal[
        "server_tool_use",
        "mcp_tool_use",
        "mcp_tool_result",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "advisor_tool_result",
    ]


SpokenBlock = ThinkingBlock | ToolUseBlock | ToolResultBlock | TextPart
Block = Annotated[ThinkingBlock | ToolUseBlock | ToolResultBlock | HostedBlock | TextPart, ByType()]


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    @model_validator(mode="after")
    def _blocks_fit_role(self) -> Self:
        for block in () if isinstance(self.content, str) else self.content:
            role = "user" if isinstance(block, ToolResultBlock) else "assistant"
            if not isinstance(block, TextPart | HostedBlock) and self.role != role:
                raise ValueError(f"a {block.type} block belongs in a message of the {role}")
        return self

    def messages(self) -> Iterator[Message]:
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        pieces = []
        spoken = [block for block in self.content if not isinstance(block, HostedBlock)]
        for is_text, blocks in groupby(spoken, lambda block: isinstance(block, TextPart)):
            run = [_piece(self.role, block) for block in blocks]
            pieces += [Message(self.role, "\n".join(piece.content for piece in run))] if is_text else run
        if self.role == "assistant":
            yield assistant_turn(pieces)
        else:  # results follow their calls at once, as templates demand
            yield from sorted(pieces, key=lambda piece: piece.role != "tool") or [Message(self.role)]


def _piece(role: Role, block: SpokenBlock) -> Message:
    match block:
        case TextPart():
            return Message(role, block.text)
        case ThinkingBlock():
            return Message(role, reasoning=block.thinking)
        case ToolUseBlock():
            return Message(
                role, tool_calls=[ToolCall(block.name, json.dumps(block.input, ensure_ascii=False), block.id)]
            )
        case ToolResultBlock():
            text = joined(block.content)
            needs_label = block.is_error and not text.lower().startswith("error")
            return Message("tool", f"Error: {text}" if needs_label else text, tool_call_id=block.tool_use_id)


class ClientTool(Function):
    type: Literal["custom"] = "custom"
    parameters: Json | None = Field(None, alias="input_schema")


class AnthropicTool(RequestModel):
    """A tool that only Anthropic's servers or models know, such as web_search. It is left out."""

    type: str

    @field_validator("type")
    @classmethod
    def _is_not_openai(cls, kind: str) -> str:
        if kind == "function":
            raise ValueError("in this protocol a tool has no type, and holds its name and input_schema itself")
        return kind


class ToolChoiceOptions(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(RequestModel):
    """The budget is a hint that no chat template takes; max_tokens bounds thinking and text together."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputSchema(RequestModel):
    type: Literal["json_schema"] = "json_schema"
    json_schema: Json = Field(alias="schema")


class OutputOptions(RequestModel):
    effort: Effort | None = None
    format: OutputSchema | None = None


class MessagesRequest(ConversationRequest):
    messages: Items[Turn] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Text = ""
    tools: Items[Annotated[ClientTool | AnthropicTool, ByType()]] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoiceOptions = ToolChoiceOptions()
    stop_sequences: Stops = Field([])
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    output_format: OutputSchema | None = Field(None, description="The earlier spelling of output_config.format.")
    n: Literal[1] = 1

    mcp_servers: Annotated[None, refuse("this server runs no tools of its own")] = None
    container: Annotated[None, refuse("this server runs no tools of its own")] = None

    def _prompt(self) -> Conversation:
        """In this protocol, a last message that is the assistant's is there to be continued."""
        messages = [Message("system", system)] if (system := joined(self.system)) else []
        messages += [message for turn in self.messages for message in turn.messages()]
        if len(messages) > limits.MESSAGES:
            raise invalid("messages", f"there are more than {limits.MESSAGES}, with each tool result counted as one")
        enabled = None if self.thinking is None else self.thinking.type != "disabled"
        thinking = thinking_variables(self.output_config.effort, enabled=enabled)
        tools = [tool.tool() for tool in self.tools if isinstance(tool, ClientTool)]
        return self.conversation(messages, tools, thinking, prefill=messages[-1].role == "assistant")

    def translate(self) -> Request:
        choices: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
        choice = choices.get(self.tool_choice.type, NamedTool(self.tool_choice.name))
        conversation, output = self._prompt(), self.output_config.format or self.output_format
        request = self.request(conversation)
        return replace(
            request,
            stop=[text for text in self.stop_sequences if text] or request.stop,
            tool_choice=check_tool_choice(choice, conversation.tools),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format={"type": "json_schema", "json_schema": {"schema": output.json_schema}} if output else None,
        )
