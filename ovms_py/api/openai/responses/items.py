"""Input items, and the messages that they make. Every output item is also one of these."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, field_validator

from io_processing.conversation import Message, ToolCall
from ovms_py.api.fields import ByType, Items, Text, TextPart, assistant_turn, joined
from ovms_py.api.http.body import RequestModel
from ovms_py.api.openai.responses.tools import custom_arguments, flat_name


class MessageItem(RequestModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text = ""

    def message(self) -> Message:
        return Message(self.role, joined(self.content))


class ReasoningItem(RequestModel):
    type: Literal["reasoning"]
    summary: Items[TextPart] = Field([])
    content: Items[TextPart] = Field([])

    def message(self) -> Message:
        return Message("assistant", reasoning=joined(self.content or self.summary))


class CallItem(RequestModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: str = Field("", description="Of a function.")
    input: str = Field("", description="Of a custom tool.")

    def message(self) -> Message:
        arguments = self.arguments if self.type == "function_call" else custom_arguments(self.input)
        return Message(
            "assistant", tool_calls=[ToolCall(flat_name(self.namespace, self.name), arguments, self.call_id)]
        )


class CallOutputItem(RequestModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Text = ""

    def message(self) -> Message:
        return Message("tool", joined(self.output), tool_call_id=self.call_id)


class ItemReference(RequestModel):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: str


class HostedItem(RequestModel):
    """The trace of a tool that OpenAI's own servers ran. It is left out, as such tools are."""

    type: str = Field(json_schema_extra={"pattern": "^mcp_|_call$|_output$"})

    @field_validator("type")
    @classmethod
    def _is_hosted(cls, kind: str) -> str:
        if not (kind.startswith("mcp_") or kind.endswith(("_call", "_output"))):
            raise ValueError(f"not supported: an item of type {kind!r}")
        return kind


SpokenItem = MessageItem | ReasoningItem | CallItem | CallOutputItem
Item = Annotated[SpokenItem | ItemReference | HostedItem, ByType()]


def to_messages(items: Iterable[SpokenItem]) -> list[Message]:
    turns: list[list[Message]] = []
    for piece in (item.message() for item in items):
        last = turns[-1][-1] if turns else None
        # One reply never has two texts in a row, nor reasoning after its text: those are two replies.
        if last and last.role == piece.role == "assistant" and (piece.tool_calls or not last.content):
            turns[-1].append(piece)
        else:
            turns.append([piece])
    return [assistant_turn(turn) if turn[0].role == "assistant" else turn[0] for turn in turns]
