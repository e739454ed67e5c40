"""What a client asks of a language model and what comes back, whichever protocol carries it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from io_processing.conversation import SYSTEM_ROLES, Conversation, Event, JsonObject, Role
from io_processing.output.pieces import CallProgress
from ovms_py.engine.protocol import Sampling
from ovms_py.processor.infill import Infill


@dataclass(frozen=True)
class NamedTool:
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True)
class Request:
    """A conversation goes through the chat template and the parsers. Text or ids are continued as they are."""

    prompt: Conversation | Infill | str | Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1
    stop: Sequence[str] = ()
    include_stop: bool = False
    tool_choice: ToolChoice = "auto"
    withheld_tools: Collection[str] = ()  # by name: the client has these too, and forbids the model to call them
    unchecked_tools: Collection[str] = ()  # by name: the client takes any arguments for these
    parallel_tool_calls: bool = True
    response_format: JsonObject | None = None  # as a chat request writes it
    skip_special_tokens: bool = True  # False also turns the parsers off
    stream: bool = False
    stream_arguments: bool | None = None  # a call's name first, then pieces; None leaves it to the server
    stream_arguments_by_tool: Mapping[str, bool] = field(default_factory=dict)  # wins over stream_arguments
    # None leaves each of these to the server.
    tool_call_retries: int | None = None  # after a call that breaks its tool's schema
    min_tool_call_probability: float | None = None  # of a call's opening tag, under tool_choice auto
    thinking_budget: int | None = None  # in tokens; -1 is none at all, whatever the server's default

    def streams_arguments_of(self, tool: str) -> bool:
        return self.stream and self.stream_arguments_by_tool.get(tool, bool(self.stream_arguments))

    @property
    def prompt_field(self) -> str:
        return "messages" if isinstance(self.prompt, Conversation) else "prompt"


def question_among(roles: Sequence[Role]) -> int | None:
    """The place of the user's message that is to be answered. One right after a result brings that tool's files."""
    spoken = [place for place, role in enumerate(roles) if role not in SYSTEM_ROLES]
    last = [roles[place] for place in spoken[-2:]]
    return spoken[-1] if last[-1:] == ["user"] and "tool" not in last else None


@dataclass(frozen=True)
class TokenLogprob:
    piece: bytes
    logprob: float
    top: Sequence["TokenLogprob"] = ()  # the likeliest tokens in its place, the best first


@dataclass(frozen=True)
class PromptLogprobs:
    """The first event of a choice that asked for them. Nothing predicts a prompt's first token."""

    first_piece: bytes
    rest: Sequence[TokenLogprob]


@dataclass(frozen=True)
class Finished:
    """The last event of a choice."""

    reason: Literal["stop", "length", "tool_calls"]
    completion_tokens: int  # with those of its retries, and of a call that was withheld
    reasoning_tokens: int
    stop_string: str | None
    tokens: Sequence[int]  # all that the model wrote in its first try


ChoiceEvent = Event | CallProgress | PromptLogprobs | TokenLogprob | Finished
