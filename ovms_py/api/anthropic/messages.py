"""Anthropic's Messages API. A reply is a list of content blocks, and a stream the events that build it."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from fastapi import Response
from pydantic import Field
from typing_extensions import TypedDict

from io_processing import ArgumentsPiece, CallAbandoned, CallStart, Content, Reasoning, ToolCall
from io_processing.conversation import Conversation
from ovms_py.api import limits
from ovms_py.api.anthropic.blocks import Turn, content_parts
from ovms_py.api.anthropic.errors import error_body
from ovms_py.api.anthropic.tools import AnyTool, Toolbox, eager_streaming
from ovms_py.api.content import compose
from ovms_py.api.fields import (
    ConversationRequest,
    Items,
    Stops,
    Text,
    refuse,
    with_tools,
)
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.streaming import SSE
from ovms_py.api.http.wire import Json, JsonResponse, encode, encode_with, new_id
from ovms_py.api.reply_format import OutputFormatOptions
from ovms_py.api.replying import Reply, respond
from ovms_py.api.thinking import Budget, Effort, Mode, ThinkingOptions
from ovms_py.errors import RequestError, invalid
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import ChoiceEvent, NamedTool, Request, ToolChoice, question_among

router = json_router()

_StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
_STOP_REASONS: dict[str, _StopReason] = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ToolChoiceOptions(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesThinking(ThinkingOptions):
    type: Mode
    budget_tokens: Budget | None = None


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
    thinking: bool | MessagesThinking | None = None
    output_config: OutputOptions = OutputOptions()
    thread: ThreadOptions | None = None
    n: Literal[1] = 1

    mcp_servers: Annotated[None, refuse("this server runs no tools of its own")] = None
    container: Annotated[None, refuse("this server runs no tools of its own")] = None
    compaction: Annotated[None, refuse("ask for a summary in a message")] = None

    def _prompt(self, toolbox: Toolbox) -> Conversation:
        """In this protocol, a last message that is the assistant's is there to be continued."""
        question = question_among([turn.speaker() for turn in self.messages])
        system = compose("system", content_parts(self.system, "system", toolbox))
        messages = [system] if system.content else []
        for place, turn in enumerate(self.messages):
            messages += turn.messages(f"messages[{place}]", toolbox, is_question=place == question)
        if len(messages) > limits.MESSAGES:
            raise invalid("messages", f"there are more than {limits.MESSAGES}, with each tool result counted as one")
        thinking = self.thinking_variables(self.output_config.effort)
        return self.conversation(messages, thinking, prefill=messages[-1].role == "assistant")

    def translate(self) -> Request:
        choices: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
        choice, toolbox = choices.get(self.tool_choice.type, NamedTool(self.tool_choice.name)), Toolbox(self.tools)
        request = self.request(self._prompt(toolbox))
        return replace(
            with_tools(request, toolbox.functions(choice), choice, toolbox.withheld),
            stop=[text for text in self.stop_sequences if text] or request.stop,
            parallel_tool_calls=self.parallel_tool_calls and not self.tool_choice.disable_parallel_tool_use,
            stream_arguments_by_tool=eager_streaming(self.tools),
        )


class _Head(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str


class _Stop(TypedDict):
    stop_reason: _StopReason
    stop_sequence: str | None


class MessageUsage(TypedDict):
    """Here the cached tokens are not part of `input_tokens`. A stream's last count replaces its first."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageObject(_Head, _Stop):
    usage: MessageUsage
    content: Annotated[list[Json], Field(description="Anthropic's blocks of type thinking, text and tool_use.")]


@dataclass
class _Block:
    empty: Json
    pieces: list[str] = field(default_factory=list)

    def encoded(self) -> bytes:
        kind, text = self.empty["type"], "".join(self.pieces)
        if kind == "tool_use":  # as the model wrote it: decoding and encoding again would change its digits
            return encode_with({key: self.empty[key] for key in ("type", "id", "name")}, "input", text.encode())
        return encode(self.empty | {kind: text})


class MessagesReply(Reply):
    framing = SSE
    can_stream_arguments = True

    def __init__(self, model: str) -> None:
        self._head: _Head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._blocks: list[_Block] = []
        self._open: str | None = None  # the type of the last block, until it stops

    def start(self) -> Iterator[Json]:
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": message | {"usage": self._usage()}}

    def add(self, index: int, event: ChoiceEvent) -> Iterator[Json]:
        match event:
            case Reasoning(text):
                yield from self._write({"type": "thinking", "thinking": "", "signature": ""}, text)
            case Content(text):
                yield from self._write({"type": "text", "text": ""}, text)
            case CallStart(name, call_id):
                yield from self._start(_tool_use(name, call_id))
            case ArgumentsPiece(text):
                yield from self._write(self._blocks[-1].empty, text)
            case ToolCall(name, arguments, call_id):
                if self._open != "tool_use":
                    yield from self._write(_tool_use(name, call_id), arguments)
                yield from self._close()
            case CallAbandoned():
                yield from self._close()

    def end(self) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop", **self.verbose()}

    def fail(self, error: RequestError) -> Iterator[Json]:
        yield dict(error_body(error))

    def whole(self) -> bytes:
        content = b"[%b]" % b",".join(block.encoded() for block in self._blocks)
        return encode_with({**self._head, **self._stop(), "usage": self._usage(), **self.verbose()}, "content", content)

    def _start(self, empty: Json) -> Iterator[Json]:
        yield from self._close()
        self._open = empty["type"]
        self._blocks.append(_Block(empty))
        yield self._block_event("start", content_block=empty)

    def _write(self, empty: Json, text: str) -> Iterator[Json]:
        kind = empty["type"]
        if self._open != kind:
            yield from self._start(empty)
        self._blocks[-1].pieces.append(text)
        if kind == "tool_use":
            yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": text})
        else:
            yield self._block_event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _close(self) -> Iterator[Json]:
        if self._open:
            self._open = None
            yield self._block_event("stop")

    def _block_event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}

    def _stop(self) -> _Stop:
        end = self.generation.finished[0]
        if end.reason == "stop" and end.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
        return {"stop_reason": _STOP_REASONS[end.reason], "stop_sequence": None}

    def _usage(self) -> MessageUsage:
        used = self.generation
        return {
            "input_tokens": used.prompt_tokens - used.cached_tokens,
            "cache_read_input_tokens": used.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": used.completion_tokens,
        }


def _tool_use(name: str, call_id: str) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": {}}


class TokenCount(TypedDict):
    input_tokens: int


@router.post("/messages", response_model=MessageObject, responses=MessagesReply.framing.responses)
async def create_message(body: MessagesRequest, http: HttpRequest) -> Response:
    """The next message of a conversation, as blocks of thinking, text and tool use."""
    request = await asyncio.to_thread(body.translate)
    return await respond(http, body.model, [request], MessagesReply(body.model))


@router.post("/messages/count_tokens", response_model=TokenCount)
async def count_message_tokens(body: MessagesRequest, http: HttpRequest) -> Response:
    """How many tokens the prompt of this request has, its tools included."""
    request = await asyncio.to_thread(body.translate)
    async with registry_of(http).use(body.model, LanguageModel) as model:
        return JsonResponse(TokenCount(input_tokens=await model.count_tokens(request)))
