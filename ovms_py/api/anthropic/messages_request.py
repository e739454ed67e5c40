"""A request of the Messages API."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from io_processing.conversation import Conversation
from ovms_py.api import limits
from ovms_py.api.anthropic.blocks import Turn, content_pieces
from ovms_py.api.anthropic.tools import AnyTool, Toolbox, eagerness
from ovms_py.api.content import compose, question_among
from ovms_py.api.fields import (
    ConversationRequest,
    Effort,
    Items,
    Stops,
    Text,
    check_tool_choice,
    refuse,
    thinking_variables,
)
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json
from ovms_py.errors import invalid
from ovms_py.text.request import NamedTool, Request, ToolChoice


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
    tools: Items[AnyTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoiceOptions = ToolChoiceOptions()
    stop_sequences: Stops = Field([])
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    output_format: OutputSchema | None = Field(None, description="The earlier spelling of output_config.format.")
    n: Literal[1] = 1

    mcp_servers: Annotated[None, refuse("this server runs no tools of its own")] = None
    container: Annotated[None, refuse("this server runs no tools of its own")] = None

    def _prompt(self, choice: ToolChoice) -> Conversation:
        """In this protocol, a last message that is the assistant's is there to be continued."""
        toolbox, question = Toolbox(self.tools), question_among([turn.speaker() for turn in self.messages])
        system = compose("system", content_pieces(self.system, "system", toolbox))
        messages = [system] if system.content else []
        for place, turn in enumerate(self.messages):
            messages += turn.messages(f"messages[{place}]", toolbox, is_question=place == question)
        if len(messages) > limits.MESSAGES:
            raise invalid("messages", f"there are more than {limits.MESSAGES}, with each tool result counted as one")
        enabled = None if self.thinking is None else self.thinking.type != "disabled"
        thinking = thinking_variables(self.output_config.effort, enabled=enabled)
        return self.conversation(
            messages, toolbox.functions(choice), thinking, prefill=messages[-1].role == "assistant"
        )

    def translate(self) -> Request:
        choices: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
        choice = choices.get(self.tool_choice.type, NamedTool(self.tool_choice.name))
        conversation, output = self._prompt(choice), self.output_config.format or self.output_format
        request = self.request(conversation)
        return replace(
            request,
            stop=[text for text in self.stop_sequences if text] or request.stop,
            tool_choice=check_tool_choice(choice, conversation.tools),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            stream_arguments_by_tool=eagerness(self.tools),
            response_format={"type": "json_schema", "json_schema": {"schema": output.json_schema}} if output else None,
        )
