"""The blocks of a message's content, and the messages that they make."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from io_processing.conversation import Image, Message, Role, ToolCall
from ovms_py.api.anthropic.tools import Toolbox, ToolChange, ToolReference
from ovms_py.api.content import ContentPart, Unreadable, assistant_turn, compose
from ovms_py.api.fields import ByType, Items, Text, TextPart, UnknownPart, joined
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json


class Base64Source(RequestModel):
    type: Literal["base64"] = "base64"
    media_type: str = Field("image/png", pattern=r"^[\w.+-]+/[\w.+-]+$")
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(RequestModel):
    type: Literal["url"]
    url: str


class ImageBlock(RequestModel):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource | UnknownPart, ByType()]


class DocumentSource(RequestModel):
    """The last three types are refused in the user's last message. Elsewhere the model reads that it was left out."""

    type: Literal["text", "content", "base64", "url", "file"]
    data: str = ""
    content: str | Items[Annotated[TextPart | ImageBlock | UnknownPart, ByType()]] = ""


class DocumentBlock(RequestModel):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""


class SearchResultBlock(RequestModel):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: Text = ""


Material = TextPart | ImageBlock | DocumentBlock | SearchResultBlock | ToolReference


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
    content: str | Items[Annotated[Material | UnknownPart, ByType()]] = ""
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


Block = Material | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChange | HostedBlock | UnknownPart
_ROLES = {ThinkingBlock: "assistant", ToolUseBlock: "assistant", ToolResultBlock: "user", ToolChange: "system"}
_STEPS = (ThinkingBlock, ToolUseBlock, ToolResultBlock)  # each stands apart from the text around it


class Turn(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[Block, ByType()]]

    @model_validator(mode="after")
    def _blocks_fit_role(self) -> Self:
        for block in self._blocks():
            if (role := _ROLES.get(type(block), self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message of the {role}")
        return self

    def speaker(self) -> Role:
        return "tool" if any(isinstance(block, ToolResultBlock) for block in self._blocks()) else self.role

    def messages(self, field: str, toolbox: Toolbox, *, is_question: bool = False) -> list[Message]:
        placed = [(f"{field}.content[{index}]", block) for index, block in enumerate(self._blocks())]
        kept = [(where, block) for where, block in placed if not isinstance(block, HostedBlock)]
        messages = []
        for are_steps, run in groupby(kept, lambda pair: isinstance(pair[1], _STEPS)):
            if are_steps:
                messages += [_step(block, where, toolbox) for where, block in run if isinstance(block, _STEPS)]
            else:
                parts = (part for where, block in run for part in _block_parts(block, where, toolbox))
                messages.append(compose(self.role, parts, is_question=is_question))
        if self.role == "assistant":
            return [assistant_turn(messages)]
        # Results follow their calls at once, as templates demand.
        return sorted(messages, key=lambda message: message.role != "tool") or [Message(self.role)]

    def _blocks(self) -> Sequence[Block]:
        return [TextPart(text=self.content)] if isinstance(self.content, str) else self.content


def _step(block: ThinkingBlock | ToolUseBlock | ToolResultBlock, field: str, toolbox: Toolbox) -> Message:
    match block:
        case ThinkingBlock():
            return Message("assistant", reasoning=block.thinking)
        case ToolUseBlock():
            call = ToolCall(block.name, json.dumps(block.input, ensure_ascii=False), block.id)
            return Message("assistant", tool_calls=[call])
        case ToolResultBlock():
            parts = list(content_parts(block.content, f"{field}.content", toolbox))
            if block.is_error:
                text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
                parts.insert(0, text if str(text).lower().startswith("error") else f"Error: {text}")
            return replace(compose("tool", parts), tool_call_id=block.tool_use_id)


def content_parts(content: str | Sequence[Block], field: str, toolbox: Toolbox) -> Iterator[ContentPart]:
    if isinstance(content, str):
        yield content
        return
    for index, block in enumerate(content):
        yield from _block_parts(block, f"{field}[{index}]", toolbox)


def _block_parts(block: Block, field: str, toolbox: Toolbox) -> Iterator[ContentPart]:
    match block:
        case TextPart():
            yield block.text
        case ImageBlock(source=Base64Source() | UrlSource() as source):
            yield Image(source.url, field)
        case DocumentBlock(source=source):
            yield from _labelled(Title=block.title, Context=block.context)
            if source.type in ("text", "content"):
                yield from content_parts(source.data or source.content, f"{field}.source.content", toolbox)
            else:
                yield Unreadable("a PDF or other file", field)
        case SearchResultBlock():
            yield from _labelled(Title=block.title, Source=block.source)
            yield joined(block.content)
        case ToolReference():
            yield toolbox.find(block.name)
        case ToolChange():
            yield toolbox.change(block)


def _labelled(**values: str) -> Iterator[str]:
    return (f"{label}: {value}" for label, value in values.items() if value)
