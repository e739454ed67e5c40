"""A conversation, whichever protocol it arrived in, and the events that make up a reply to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

JsonObject = Mapping[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool"]
SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: JsonObject = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    deferred: bool = False  # it may be called, but the prompt's list of tools leaves it out


@dataclass(frozen=True)
class ToolCall:
    """A call, past or just parsed. `arguments` is JSON text, so that digits stay as they were written."""

    name: str
    arguments: str
    id: str = ""


@dataclass(frozen=True)
class Image:
    source: str  # a data URL, a web address or a path
    field: str  # where the request holds it
    at: int = 0  # its place in the message's content


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    name: str = ""
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class Conversation:
    """With `prefill`, the reply continues the last message, an assistant's, instead of opening a turn."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    template_variables: JsonObject = field(default_factory=dict)
    prefill: bool = False


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


Event = Reasoning | Content | ToolCall
