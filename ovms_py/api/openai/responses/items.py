"""Input items, and the history of messages that they make. Every output item is also one of these."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from io_processing.conversation import Message, Role, ToolCall
from ovms_py.api import limits
from ovms_py.api.content import assistant_turn, compose
from ovms_py.api.fields import ByType, Items, TextPart, joined
from ovms_py.api.http.body import RequestModel
from ovms_py.api.openai.parts import Parts, content_parts, reasoning_in
from ovms_py.api.openai.responses.tools import SEARCH, AnyTool, Toolbox, custom_arguments, flat_name
from ovms_py.text.request import question_among


class MessageItem(RequestModel):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = ""

    def message(self, field: str, *, is_question: bool = False) -> Message:
        message = compose(self.role, content_parts(self.content, f"{field}.content"), is_question=is_question)
        return replace(message, reasoning=reasoning_in(self.content))


class AgentMessageItem(RequestModel):
    """What another agent says to this one."""

    role: ClassVar[Role] = "user"
    type: Literal["agent_message"]
    author: str = ""
    content: Parts = ""

    def message(self, field: str) -> Message:
        sender = [f"From the agent {self.author}:"] if self.author else []
        return compose(self.role, [*sender, *content_parts(self.content, f"{field}.content")])


class ReasoningItem(RequestModel):
    role: ClassVar[Role] = "assistant"
    type: Literal["reasoning"]
    summary: Items[TextPart] = Field([])
    content: Items[TextPart] = Field([])

    def message(self, field: str) -> Message:
        return Message(self.role, reasoning=joined(self.content or self.summary))


class CallItem(RequestModel):
    role: ClassVar[Role] = "assistant"
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: str = Field("", description="Of a function.")
    input: str = Field("", description="Of a custom tool.")

    def message(self, field: str) -> Message:
        arguments = self.arguments if self.type == "function_call" else custom_arguments(self.input)
        return Message(self.role, tool_calls=[ToolCall(flat_name(self.namespace, self.name), arguments, self.call_id)])


class CallOutputItem(RequestModel):
    role: ClassVar[Role] = "tool"
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Parts = ""

    def message(self, field: str) -> Message:
        return replace(compose(self.role, content_parts(self.output, f"{field}.output")), tool_call_id=self.call_id)


class SearchCallItem(RequestModel):
    role: ClassVar[Role] = "assistant"
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: Any = Field({})

    def message(self, field: str) -> Message:
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        return Message(self.role, tool_calls=[ToolCall(SEARCH, arguments, self.call_id)])


class SearchOutputItem(RequestModel):
    role: ClassVar[Role] = "tool"
    type: Literal["tool_search_output"]
    call_id: str = ""
    tools: Items[AnyTool] = Field([], max_length=limits.TOOLS)

    def message(self, field: str) -> Message:
        text = Toolbox(self.tools).announcements() or "No tool was found."
        return Message(self.role, text, tool_call_id=self.call_id)


class AddedToolsItem(RequestModel):
    role: ClassVar[Role] = "developer"
    type: Literal["additional_tools"]
    tools: Items[AnyTool] = Field([], max_length=limits.TOOLS)

    def message(self, field: str) -> Message:
        return Message(self.role, Toolbox(self.tools).announcements())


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


HistoryItem = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | CallOutputItem
    | SearchCallItem
    | SearchOutputItem
    | AddedToolsItem
)
Item = Annotated[HistoryItem | ItemReference | HostedItem, ByType()]


@dataclass(frozen=True)
class History:
    """What a list of items comes to: messages, and the tools that arrived among them."""

    messages: Sequence[Message] = ()
    added: Sequence[AnyTool] = ()  # to be listed with the request's own
    found: Sequence[AnyTool] = ()  # described in the messages

    def then(self, items: Mapping[str, HistoryItem]) -> "History":
        """With more items, each keyed by the request field that holds it."""
        added, found = list(self.added), list(self.found)
        has_answered = any(message.role == "assistant" for message in self.messages)
        kept: list[tuple[str, HistoryItem]] = []
        for field, item in items.items():
            has_answered |= item.role == "assistant"
            if isinstance(item, AddedToolsItem) and not has_answered:  # no prompt is cached yet, so list them first
                added += item.tools
                continue
            if isinstance(item, AddedToolsItem | SearchOutputItem):
                found += item.tools
            kept.append((field, item))
        question = question_among([item.role for _, item in kept])
        messages = [
            item.message(field, is_question=place == question) if isinstance(item, MessageItem) else item.message(field)
            for place, (field, item) in enumerate(kept)
        ]
        return History([*self.messages, *_turns(messages)], added, found)

    def with_reply(self, turn: "History") -> "History":
        """With the model's reply, for the store. Its images get field names that the next request's cannot have."""
        messages = [_as_stored(message, place) for place, message in enumerate(self.messages)]
        return replace(self, messages=[*messages, *turn.messages])


def _as_stored(message: Message, place: int) -> Message:
    field = f"previous_response_id.messages[{place}].images"
    images = [replace(image, field=f"{field}[{index}]") for index, image in enumerate(message.images)]
    return replace(message, images=images) if images else message


def _turns(messages: Iterable[Message]) -> list[Message]:
    turns: list[list[Message]] = []
    for message in messages:
        last = turns[-1][-1] if turns else None
        # One reply never has two texts in a row, nor reasoning after its text: those are two replies.
        if last and last.role == message.role == "assistant" and (message.tool_calls or not last.content):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [assistant_turn(turn) if turn[0].role == "assistant" else turn[0] for turn in turns]
