"""OpenAI's chat completions."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NotRequired

from fastapi import Response
from pydantic import AliasChoices, BeforeValidator, Field
from typing_extensions import TypedDict

from io_processing import ArgumentsPiece, CallStart, Content, Reasoning, ToolCall
from io_processing.conversation import Message, Role
from ovms_py.api import limits
from ovms_py.api.content import compose
from ovms_py.api.fields import (
    ChatTool,
    ChatToolChoice,
    ConversationRequest,
    Function,
    Items,
    TokenLimit,
    refuse,
    with_chat_tools,
)
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.routing import HttpRequest, json_router
from ovms_py.api.http.wire import Json
from ovms_py.api.logprobs import LogprobFields, token_entry
from ovms_py.api.openai.choices import ChoicesReply, CompletionUsage, Head, StreamOptions
from ovms_py.api.openai.inspection import Inspection, inspection
from ovms_py.api.openai.parts import Parts, content_parts, reasoning_in
from ovms_py.api.replying import respond
from ovms_py.api.thinking import Effort
from ovms_py.errors import invalid
from ovms_py.text.request import ChoiceEvent, Finished, Request, TokenLogprob, question_among

router = json_router()

FinishReason = Literal["stop", "length", "tool_calls", "function_call"]


def _absent_if_blank(given: Any) -> Any:
    """Some clients write every field of their types, also those that they have not set."""
    return given if (any(given.values()) if isinstance(given, dict) else given) else None


class CalledFunction(RequestModel):
    name: str
    arguments: str | Json = ""

    def call(self, call_id: str = "") -> ToolCall:
        text = self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)
        return ToolCall(self.name, text, call_id)


class PastCall(RequestModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(RequestModel):
    role: Literal[Role, "function"]
    content: Parts = ""
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[PastCall] = Field([])
    tool_call_id: str = ""
    function_call: Annotated[CalledFunction | None, BeforeValidator(_absent_if_blank)] = None
    audio: Annotated[None, refuse("this server takes text and images")] = None
    images: Annotated[None, refuse("send an image as a part of content, of type image_url")] = None

    @property
    def speaker(self) -> Role:
        return "tool" if self.role == "function" else self.role

    def message(self, field: str, *, is_question: bool) -> Message:
        calls = [past.function.call(past.id) for past in self.tool_calls]
        return replace(
            compose(self.speaker, content_parts(self.content, f"{field}.content"), is_question=is_question),
            reasoning=self.reasoning_content or reasoning_in(self.content),
            tool_calls=[self.function_call.call()] if self.function_call and not calls else calls,
            tool_call_id=self.tool_call_id,
            name=self.name,
        )


class ChatRequest(LogprobFields, ConversationRequest):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    tools: Items[ChatTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ChatToolChoice = "auto"
    functions: Items[Function] = Field(
        [], max_length=limits.TOOLS, description="The older form of tools. The reply's call is then its function_call."
    )
    function_call: Annotated[Literal["auto", "none"] | Function | None, BeforeValidator(_absent_if_blank)] = Field(
        None, description="The older form of tool_choice."
    )
    max_completion_tokens: TokenLimit = Field(None, description="Wins over max_tokens.")
    reasoning_effort: Effort | None = None
    stream_options: StreamOptions = StreamOptions()
    continue_final_message: bool = Field(False, description="Continue the last message, an assistant's.")
    add_generation_prompt: bool = Field(True, description="False opens no new turn, and so continues an assistant's.")
    inspect: bool = Field(False, description="Add `inspection` to the reply, or to a stream's last chunk.")

    modalities: Items[Literal["text"]] = Field([])
    audio: Annotated[None, refuse("this server gives text only")] = None
    web_search_options: Annotated[None, refuse("this server runs no tools of its own", even_empty=True)] = None

    def translate(self) -> Request:
        variables = self.thinking_variables()
        if not self.add_generation_prompt:
            variables["add_generation_prompt"] = False
        question = question_among([message.speaker for message in self.messages])
        messages = [
            message.message(f"messages[{place}]", is_question=place == question)
            for place, message in enumerate(self.messages)
        ]
        conversation = self.conversation(messages, variables, prefill=self.continue_final_message)
        limit = self.max_completion_tokens or self.max_tokens
        request = self.request(
            conversation, max_tokens=limit, logprobs=self.wants_logprobs, top_logprobs=self.top_logprobs
        )
        if self.functions:  # a function_call has room for one call, so none may be begun and abandoned
            request = replace(request, parallel_tool_calls=False, stream_arguments=False)
        return with_chat_tools(request, [function.tool() for function in self._functions()], self._choice())

    def _functions(self) -> list[Function]:
        if self.functions and self.tools:
            raise invalid("functions", "it is the older form of tools; send only one of the two")
        return self.functions or [tool.function for tool in self.tools]

    def _choice(self) -> ChatToolChoice:
        if self.function_call in (None, "auto"):
            return self.tool_choice
        if self.tool_choice != "auto":
            raise invalid("function_call", "it is the older form of tool_choice; send only one of the two")
        if not isinstance(named := self.function_call, Function):
            return "none"
        if all(function.name != named.name for function in self._functions()):
            raise invalid("function_call", f"{named.name!r} is not among the functions")
        return ChatTool(function=named)


class ChatCall(TypedDict):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ChatCall]]
    function_call: NotRequired[dict[Literal["name", "arguments"], str]]


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: Json | None
    finish_reason: FinishReason


class _Completion(Head):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage


class ChatCompletion(_Completion):
    inspection: NotRequired[Annotated[Inspection, Field(description="Only with `inspect: true`.")]]


@dataclass
class _Streamed:
    """What one choice has sent so far."""

    as_function: bool  # the request had `functions`, and is answered in that older form
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ChatCall] = field(default_factory=list)

    def new_call(self, call: ToolCall) -> Json:
        self.calls.append(
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        )
        if self.as_function:
            return {"delta": {"function_call": self.calls[-1]["function"]}}
        return self.call_delta(self.calls[-1])

    def call_delta(self, fields: Mapping[str, object]) -> Json:
        return {"delta": {"tool_calls": [{"index": len(self.calls) - 1, **fields}]}}

    def message(self) -> AssistantMessage:
        """Content is null only beside a call."""
        content = "".join(self.content) if self.content or not self.calls else None
        message: AssistantMessage = {"role": "assistant", "content": content}
        if self.reasoning:
            message["reasoning_content"] = "".join(self.reasoning)
        if self.calls and self.as_function:
            message["function_call"] = self.calls[0]["function"]
        elif self.calls:
            message["tool_calls"] = self.calls
        return message

    def finish_reason(self, end: Finished) -> FinishReason:
        return "function_call" if self.as_function and end.reason == "tool_calls" else end.reason


class ChatReply(ChoicesReply):
    id_prefix, chunk_object = "chatcmpl-", "chat.completion.chunk"
    can_stream_arguments = True

    def __init__(self, body: ChatRequest) -> None:
        super().__init__(body.model, body.stream_options, logprobs=body.wants_logprobs)
        self._streamed: dict[int, _Streamed] = {}
        self._inspect, self._as_function = body.inspect, bool(body.functions)

    def verbose(self) -> Json:
        return super().verbose() | ({"inspection": inspection(self.generation)} if self._inspect else {})

    def deltas(self, index: int, event: ChoiceEvent) -> Iterator[Json]:
        if index not in self._streamed:  # the role waits for an event, as benchmarks time the first chunk
            self._streamed[index] = _Streamed(self._as_function)
            yield {"delta": {"role": "assistant", "content": None}}
        streamed = self._streamed[index]
        match event:
            case Content():
                streamed.content.append(event.text)
                yield {"delta": {"content": event.text}}
            case Reasoning():
                streamed.reasoning.append(event.text)
                yield {"delta": {"reasoning_content": event.text}}
            case CallStart(name, call_id):
                yield streamed.new_call(ToolCall(name, "", call_id))
            case ArgumentsPiece(text):
                yield streamed.call_delta({"function": {"arguments": text}})
            case ToolCall() if not streamed.calls or streamed.calls[-1]["id"] != event.id:
                yield streamed.new_call(event)
            case Finished():
                delta = {} if streamed.content or streamed.calls else {"content": ""}
                yield {"delta": delta, "finish_reason": streamed.finish_reason(event)}

    def whole(self) -> Json:
        choices: list[ChatChoice] = [
            {
                "index": index,
                "message": self._streamed[index].message(),
                "logprobs": self.all_logprobs(index),
                "finish_reason": self._streamed[index].finish_reason(end),
            }
            for index, end in sorted(self.generation.finished.items())
        ]
        reply: _Completion = {**self.head, "object": "chat.completion", "choices": choices, "usage": self.usage()}
        return {**reply, **self.verbose()}

    def scored_tokens(self, index: int, event: ChoiceEvent) -> list[Json]:
        return [token_entry(event)] if isinstance(event, TokenLogprob) else []

    def logprobs(self, entries: list[Json]) -> Json:
        return {"content": entries, "refusal": None}


@router.post("/chat/completions", response_model=ChatCompletion, responses=ChatReply.framing.responses)
async def create_chat_completion(body: ChatRequest, http: HttpRequest) -> Response:
    """The next message of a conversation, with the model's reasoning and tool calls set apart from its text."""
    request = await asyncio.to_thread(body.translate)
    return await respond(http, body.model, [request], ChatReply(body))
