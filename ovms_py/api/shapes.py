"""The shapes of replies, for the OpenAPI description. The tests hold real replies against them."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from ovms_py.api.http.wire import Json


def replies(model: type[BaseModel], *, streams: bool = False) -> dict[int | str, Json]:
    success: Json = {"model": model, "description": "The reply."}
    if streams:
        success["description"] = "The reply, or with `stream: true` its server-sent events."
        success["content"] = {"text/event-stream": {"schema": {}}}
    return {200: success}


class ModelEntry(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    mode: Literal["chat", "embedding", "rerank"] = Field(description="The kind of model, as LiteLLM names it.")
    context_length: int | None = Field(description="In tokens, as OpenRouter names it.")
    max_model_len: int | None = Field(description="The same, as vLLM names it.")
    max_input_tokens: int | None = Field(description="The same, as Anthropic names it.")
    architecture: dict[Literal["input_modalities", "output_modalities"], list[str]]
    supported_parameters: list[str] = Field(description="With `tools` and `reasoning`, if it has a parser for them.")
    capabilities: dict[Literal["image_input", "thinking"], dict[Literal["supported"], bool]]


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelEntry]


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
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


class TokenRun(BaseModel):
    """A control token, ordinary tokens that spell one, or other text."""

    kind: Literal["control", "spelled", "text"]
    text: str
    id: int | None = Field(description="Of the control token that it is or spells.")


class Inspection(BaseModel):
    prompt: list[TokenRun]
    reply: list[TokenRun] = Field(description="All that the model wrote for the first choice.")
    tool_parser: str | None
    broken_calls: int = Field(description="Calls of the first choice that were cut or unreadable, and became content.")
    first_token_seconds: float | None = Field(description="From the start of the request, time in the queue included.")
    last_token_seconds: float | None


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: CompletionUsage
    inspection: Inspection | None = Field(None, description="Only with `inspect: true`.")


class ResponseUsage(BaseModel):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens_details: dict[Literal["reasoning_tokens"], int]


class OutputItem(BaseModel, extra="allow"):
    """With the fields that OpenAI gives an item of this type."""

    id: str
    type: Literal["reasoning", "message", "function_call", "custom_tool_call", "tool_search_call"]


class ResponseObject(BaseModel, extra="allow"):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    output: list[OutputItem]
    usage: ResponseUsage


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response.deleted"]
    deleted: Literal[True]


class ContentBlock(BaseModel, extra="allow"):
    """With the fields that Anthropic gives a block of this type."""

    type: Literal["thinking", "text", "tool_use"]


class MessageReply(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[Literal["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"], int]


class TokenCount(BaseModel):
    input_tokens: int
