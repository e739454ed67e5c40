"""A request of the Messages API."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from io_processing.conversation import Conversation
from ovms_py.api import limits
from ovms_py.api.anthropic.blocks import Turn, content_pieces
from ovms_py.api.anthropic.tools import AnyTool, Toolbox, eagerness
from ovms_py.api.content import compose
from ovms_py.api.fields import (
    ConversationRequest,
    Effort,
    Items,
    Stops,
    Text,
    refuse,
    thinking_variables,
    with_tools,
)
from ovms_py.api.http.body import RequestModel
from ovms_py.api.reply_format import OutputFormatOptions
from ovms_py.errors import invalid
from ovms_py.text.request import NamedTool, Request, ToolChoice, question_among


class ToolChoiceOptions(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(RequestModel):
    """The budget is a hint that no chat template takes; max_tokens bounds thinking and text together."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputOptions(OutputFormatOptions):
    effort: Effort | None = None


class ThreadOptions(RequestModel):
    type: Literal["create"] = Field(description="No thread is stored, so none can be continued.")


class MessagesRequest(ConversationRequest):
    messages: Items[Turn] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Text = ""
    tools: Items[AnyTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoiceOptions = ToolChoiceOptions()
    stop_sequences: Stops = Field([])
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    thread: ThreadOptions | None = None
    n: Literal[1] = 1

    mcp_servers: Annotated[None, refuse("this server runs no tools of its own")] = None
    container: Annotated[None, refuse("this server runs no tools of its own")] = None
    compaction: Annotated[None, refuse("ask for a summary in a message")] = None

    def _prompt(self, toolbox: Toolbox) -> Conversation:
        """In this protocol, a last message that is the assistant's is there to be continued."""
        question = question_among([turn.speaker() for turn in self.messages])
        system = compose("system", content_pieces(self.system, "system", toolbox))
        messages = [system] if system.content else []
        for place, turn in enumerate(self.messages):
            messages += turn.messages(f"messages[{place}]", toolbox, is_question=place == question)
        if len(messages) > limits.MESSAGES:
            raise invalid("messages", f"there are more than {limits.MESSAGES}, with each tool result counted as one")
        enabled = None if self.thinking is None else self.thinking.type != "disabled"
        thinking = thinking_variables(self.output_config.effort, enabled=enabled)
        return self.conversation(messages, thinking, prefill=messages[-1].role == "assistant")

    def translate(self) -> Request:
        choices: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
        choice, toolbox = choices.get(self.tool_choice.type, NamedTool(self.tool_choice.name)), Toolbox(self.tools)
        request = self.request(self._prompt(toolbox))
        return replace(
            with_tools(request, toolbox.functions(choice), choice, toolbox.withheld),
            stop=[text for text in self.stop_sequences if text] or request.stop,
            parallel_tool_calls=self.parallel_tool_calls and not self.tool_choice.disable_parallel_tool_use,
            stream_arguments_by_tool=eagerness(self.tools),
        )
