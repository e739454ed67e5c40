"""The shapes of replies, for the OpenAPI description. The tests hold real replies against them."""

from typing import Any, Literal

from pydantic import BaseModel

from ovms_py.api.wire import Json


def replies(model: type[BaseModel], *, streams: bool = False) -> dict[int | str, Json]:
    success: Json = {"model": model, "description": "The reply."}
    if streams:
        success["description"] = "The reply, or with `stream: true` its server-sent events."
        success["content"] = {"text/event-stream": {"schema": {}}}
    return {200: success}


def failures(model: type[BaseModel]) -> dict[int | str, Json]:
    return {
        "4XX": {"model": model, "description": "The request is refused. With 429, Retry-After says when to try again."},
        "5XX": {"model": model, "description": "The model is not ready, or failed."},
    }


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int] = {}
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]


class CompletionChoice(BaseModel):
    index: int
    text: str
    logprobs: dict[Literal["tokens", "token_logprobs", "top_logprobs", "text_offset"], list[Any]] | None
    finish_reason: Literal["stop", "length"]


class Completion(BaseModel):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: CompletionUsage


class ChatCall(BaseModel):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[ChatCall] = []


class ChatChoice(BaseModel):
    index: int
    message: AssistantMessage
    logprobs: dict[Literal["content", "refusal"], list[Json] | None] | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: CompletionUsage
