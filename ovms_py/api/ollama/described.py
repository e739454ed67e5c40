"""The shapes of Ollama's replies, for the OpenAPI description. The tests hold real replies against them."""

from typing import Literal

from pydantic import BaseModel

from ovms_py.api.http.wire import Json


def replies(model: type[BaseModel], *, streams: bool = False) -> dict[int | str, Json]:
    success: Json = {"model": model, "description": "The reply."}
    if streams:
        success["description"] = "Lines of this shape, or with `stream: false` the whole reply in one."
        success["content"] = {"application/x-ndjson": {"schema": {}}}
    return {200: success}


class OllamaLine(BaseModel, extra="allow"):
    """The last one also has Ollama's counts of tokens, and its durations in nanoseconds."""

    model: str
    created_at: str
    done: bool
    done_reason: Literal["stop", "length", "load", "unload"] | None = None


class OllamaChatLine(OllamaLine):
    message: dict[Literal["role", "content", "thinking", "tool_calls"], str | list[Json]]


class OllamaGenerateLine(OllamaLine):
    response: str
    thinking: str = ""
    context: list[int] = []


class OllamaVectors(BaseModel):
    model: str
    embeddings: list[list[float]]
    total_duration: int
    load_duration: int
    prompt_eval_count: int


class OllamaVector(BaseModel):
    embedding: list[float]


class OllamaModel(BaseModel, extra="allow"):
    """With the other fields that Ollama gives it on this route."""

    modified_at: str
    details: Json
    capabilities: list[Literal["completion", "embedding", "tools", "thinking", "vision"]]


class OllamaModels(BaseModel):
    models: list[OllamaModel]


class OllamaVersion(BaseModel):
    version: str
