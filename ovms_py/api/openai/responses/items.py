"""Input items, and the history of messages that they make. Every output item is also one of these."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from io_processing.conversation import SYSTEM_ROLES, Message, Role, ToolCall
from ovms_py.api import limits
from ovms_py.api.content import assistant_turn, compose
from ovms_py.api.fields import ByType, Items, TextPart, joined
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json
from ovms_py.api.openai.parts import ImagePart, Parts, content_parts, reasoning_in
from ovms_py.api.openai.responses import compaction
from ovms_py.api.openai.responses.built_in import past_arguments
from ovms_py.api.openai.responses.tools import SEARCH, AnyTool, Toolbox, ToolUpdate, custom_arguments, flat_name
from ovms_py.api.reply_format import TextOptions
from ovms_py.api.thinking import Effort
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


class BuiltInCallItem(RequestModel):
    role: ClassVar[Role] = "assistant"
    type: Literal["shell_call", "local_shell_call", "apply_patch_call", "computer_call"]
    call_id: str = ""
    action: Json = Field({})
    actions: Items[Json] = Field([], description="Of a computer, in place of action.")
    operation: Json = Field({}, description="Of apply_patch, in place of action.")

    def message(self, field: str) -> Message:
        name = self.type.removesuffix("_call")
        arguments = past_arguments(name, self.actions or [self.action or self.operation])
        return Message(self.role, tool_calls=[ToolCall(name, arguments, self.call_id)])


class Outcome(RequestModel):
    type: Literal["exit", "timeout"] = "exit"
    exit_code: int = 0


class CommandOutput(RequestModel):
    stdout: str = ""
    stderr: str = ""
    outcome: Outcome = Outcome.model_construct()

    def text(self) -> str:
        end = "Timed out." if self.outcome.type == "timeout" else f"Exit code {self.outcome.exit_code}."
        return "\n".join(filter(None, [self.stdout.rstrip("\n"), self.stderr.rstrip("\n"), end]))


class BuiltInOutputItem(RequestModel):
    role: ClassVar[Role] = "tool"
    type: Literal["shell_call_output", "local_shell_call_output", "apply_patch_call_output", "computer_call_output"]
    call_id: str = Field("", description="Without it, the item answers the next call.")
    status: str = ""
    output: str | Items[CommandOutput] | ImagePart = ""

    def message(self, field: str) -> Message:
        if isinstance(self.output, ImagePart):
            message = compose(self.role, [self.output.image(f"{field}.output")])
        elif not isinstance(self.output, str):
            message = compose(self.role, [command.text() for command in self.output])
        elif self.status == "failed":
            message = Message(self.role, f"Failed. {self.output}".rstrip())
        else:
            message = Message(self.role, self.output or "Done.")
        return replace(message, tool_call_id=self.call_id)


class TimeItem(RequestModel):
    """A reminder, or what the clock on OpenAI's servers said."""

    role: ClassVar[Role] = "developer"
    type: Literal["current_time_reminder", "clock_call_output"]
    time: str = Field(validation_alias=AliasChoices("current_time", "output"))

    def message(self, field: str) -> Message:
        return Message(self.role, f"The time is now {self.time}.")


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


class CompactionTrigger(RequestModel):
    """As the last item, it asks for a compaction in place of an answer."""

    type: Literal["compaction_trigger"]


class CompactionItem(RequestModel):
    """It stands for all before it but the system messages and the user's last one."""

    role: ClassVar[Role] = "user"
    type: Literal["compaction"]
    encrypted_content: str

    @field_validator("encrypted_content")
    @classmethod
    def _is_ours(cls, content: str) -> str:
        compaction.unpacked(content)
        return content

    def message(self, field: str) -> Message:
        return Message(self.role, compaction.INTRODUCTION + compaction.unpacked(self.encrypted_content))


class ReasoningUpdate(RequestModel):
    effort: Effort | None = None


class UpdateItem(RequestModel):
    """What it sets holds for the rest of the conversation, in place of the request's own setting."""

    type: Literal["configuration_update"]
    reasoning: ReasoningUpdate = ReasoningUpdate()
    text: TextOptions | None = None
    tools: ToolUpdate | None = None


class ItemReference(RequestModel):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: str


_HOSTED = "^(mcp_.*|.*_call|.*_output|program|reasoning_deadline)$"


class HostedItem(RequestModel):
    """The trace of what OpenAI's own servers did, such as a search. It is left out, as their tools are."""

    type: str = Field(json_schema_extra={"pattern": _HOSTED})

    @field_validator("type")
    @classmethod
    def _is_hosted(cls, kind: str) -> str:
        if not re.fullmatch(_HOSTED, kind):
            raise ValueError(f"not supported: an item of type {kind!r}")
        return kind


def _typed(item: Any) -> Any:
    """A reference may leave its type out, as a message may."""
    is_reference = isinstance(item, dict) and [key for key, value in item.items() if value is not None] == ["id"]
    return item | {"type": "item_reference"} if is_reference else item


SpokenItem = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | CallOutputItem
    | BuiltInCallItem
    | BuiltInOutputItem
    | SearchCallItem
    | SearchOutputItem
    | AddedToolsItem
    | TimeItem
    | CompactionItem
)
HistoryItem = SpokenItem | UpdateItem
Item = Annotated[HistoryItem | CompactionTrigger | ItemReference | HostedItem, ByType(), BeforeValidator(_typed)]


@dataclass(frozen=True)
class History:
    """What a list of items comes to: messages, and the tools and settings that arrived among them."""

    messages: Sequence[Message] = ()
    added: Sequence[AnyTool] = ()  # to be listed with the request's own
    found: Sequence[AnyTool] = ()  # described in the messages
    updates: Sequence[UpdateItem] = ()

    def then(self, items: Mapping[str, HistoryItem]) -> "History":
        """With more items, each keyed by the request field that holds it."""
        added, found, updates = list(self.added), list(self.found), list(self.updates)
        has_answered = any(message.role == "assistant" for message in self.messages)
        kept: list[tuple[str, SpokenItem]] = []
        for field, item in items.items():
            if isinstance(item, UpdateItem):
                updates.append(item)
                continue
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
        if summaries := [place for place, (_, item) in enumerate(kept) if isinstance(item, CompactionItem)]:
            earlier, later = [*self.messages, *messages[: summaries[-1]]], messages[summaries[-1] :]
            return History([*outlasting(earlier), *_turns(later)], added, found, updates)
        return History([*self.messages, *_turns(messages)], added, found, updates)

    def with_reply(self, output: Mapping[str, HistoryItem]) -> "History":
        """With the model's reply, for the store. Its images get field names that the next request's cannot have."""
        messages = [_as_stored(message, place) for place, message in enumerate(self.messages)]
        return replace(self, messages=messages).then(output)


def outlasting(messages: Sequence[Message]) -> list[Message]:
    """What stays beside a summary. A small model's summary may lose the very task, so the user's last words stay."""
    said = [each for each in messages if each.role == "user" and not each.content.startswith(compaction.INTRODUCTION)]
    return [*(each for each in messages if each.role in SYSTEM_ROLES), *said[-1:]]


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
