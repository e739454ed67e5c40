"""OpenAI's chat completions."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import AliasChoices, Field

from io_processing import ArgumentsPiece, CallStart, Content, Reasoning, ToolCall
from io_processing.conversation import Message, Role
from ovms_py.api import limits, shapes
from ovms_py.api.content import compose
from ovms_py.api.fields import (
    ChatTool,
    ChatToolChoice,
    ConversationRequest,
    Count,
    Effort,
    Items,
    refuse,
    thinking_variables,
    with_chat_tools,
)
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.routing import HttpRequest, json_router
from ovms_py.api.http.wire import Json
from ovms_py.api.openai.choices import ChoicesReply, StreamOptions
from ovms_py.api.openai.parts import Parts, pieces, reasoning_in
from ovms_py.api.openai.token_runs import inspection
from ovms_py.api.replying import respond
from ovms_py.text.choice import ChoiceEvent
from ovms_py.text.request import Finished, Request, TokenLogprob, question_among

router = json_router()

LegacyFunctions = Annotated[None, refuse("use tools, tool_choice and tool_calls")]


class CalledFunction(RequestModel):
    name: str
    arguments: str | Json = ""


class PastCall(RequestModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def call(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(self.function.name, text, self.id)


class ChatMessage(RequestModel):
    role: Role
    content: Parts = ""
    name: str = ""
    reasoning_content: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[PastCall] = Field([])
    tool_call_id: str = ""
    function_call: LegacyFunctions = None
    audio: Annotated[None, refuse("this server takes text and images")] = None
    images: Annotated[None, refuse("send an image as a part of content, of type image_url")] = None

    def message(self, field: str, *, is_question: bool) -> Message:
        return replace(
            compose(self.role, pieces(self.content, f"{field}.content"), is_question=is_question),
            reasoning=self.reasoning_content or reasoning_in(self.content),
            tool_calls=[past.call() for past in self.tool_calls],
            tool_call_id=self.tool_call_id,
            name=self.name,
        )


class ChatRequest(ConversationRequest):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    tools: Items[ChatTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ChatToolChoice = "auto"
    max_completion_tokens: Count | None = Field(None, description="Wins over max_tokens.")
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    stream_options: StreamOptions = StreamOptions()
    continue_final_message: bool = Field(False, description="Continue the last message, an assistant's.")
    add_generation_prompt: bool = Field(True, description="False opens no new turn, and so continues an assistant's.")
    inspect: bool = Field(False, description="Add `inspection` to the reply, or to a stream's last chunk.")

    top_logprobs: Annotated[None, refuse("the engine reports only the chosen token, with logprobs: true")] = None
    modalities: Items[Literal["text"]] = Field([])
    audio: Annotated[None, refuse("this server gives text only")] = None
    web_search_options: Annotated[None, refuse("this server runs no tools of its own", even_empty=True)] = None
    functions: LegacyFunctions = None
    function_call: LegacyFunctions = None

    def translate(self) -> Request:
        variables = thinking_variables(self.reasoning_effort)
        if not self.add_generation_prompt:
            variables["add_generation_prompt"] = False
        question = question_among([message.role for message in self.messages])
        messages = [
            message.message(f"messages[{place}]", is_question=place == question)
            for place, message in enumerate(self.messages)
        ]
        conversation = self.conversation(messages, variables, prefill=self.continue_final_message)
        limit = self.max_completion_tokens or self.max_tokens
        request = self.request(conversation, max_tokens=limit, logprobs=self.logprobs)
        return with_chat_tools(request, [tool.function.tool() for tool in self.tools], self.tool_choice)


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    takes_pieces = True

    def __init__(self, body: ChatRequest) -> None:
        super().__init__(body.model, body.stream_options, logprobs=body.logprobs)
        self._said: dict[int, dict[str, list[Any]]] = {}  # the pieces of each field of each choice's message
        self._inspect = body.inspect

    def verbose(self) -> Json:
        return super().verbose() | ({"inspection": inspection(self.generation)} if self._inspect else {})

    def deltas(self, index: int, event: ChoiceEvent) -> Iterator[Json]:
        if index not in self._said:  # and no sooner, for benchmarks take the first chunk as the first token
            self._said[index] = defaultdict(list)
            yield {"delta": {"role": "assistant", "content": None}}
        said = self._said[index]
        match event:
            case Reasoning() | Content():
                field = "content" if isinstance(event, Content) else "reasoning_content"
                said[field].append(event.text)
                yield {"delta": {field: event.text}}
            case CallStart(name, call_id):
                yield _new_call(said["tool_calls"], ToolCall(name, "", call_id))
            case ArgumentsPiece(text):
                yield _call_delta(said["tool_calls"], {"function": {"arguments": text}})
            case ToolCall() if not said["tool_calls"] or said["tool_calls"][-1]["id"] != event.id:
                yield _new_call(said["tool_calls"], event)
            case Finished(reason):
                # Content is null only beside a call.
                delta = {} if "content" in said or "tool_calls" in said else {"content": ""}
                yield {"delta": delta, "finish_reason": reason}

    def choice(self, index: int) -> Json:
        said = self._said[index]
        message = {"role": "assistant", "content": None if "tool_calls" in said else ""}
        fields = {field: each if field == "tool_calls" else "".join(each) for field, each in said.items()}
        return {"message": message | fields}

    def logprobs(self, index: int, tokens: list[TokenLogprob], *, whole: bool) -> Json:
        content = [
            {
                "token": token.piece.decode(errors="replace"),
                "bytes": list(token.piece),
                "logprob": token.logprob,
                "top_logprobs": [],
            }
            for token in tokens
        ]
        return {"content": content, "refusal": None}


def _new_call(calls: list[Json], call: ToolCall) -> Json:
    calls.append({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
    return _call_delta(calls, calls[-1])


def _call_delta(calls: list[Json], news: Json) -> Json:
    return {"delta": {"tool_calls": [{"index": len(calls) - 1, **news}]}}


@router.post("/chat/completions", responses=shapes.replies(shapes.ChatCompletion, streams=True))
async def create_chat_completion(body: ChatRequest, http: HttpRequest) -> Response:
    """The next message of a conversation, with the model's reasoning and tool calls set apart from its text."""
    request = await asyncio.to_thread(body.translate)
    return await respond(http, body.model, [request], ChatReply(body))
