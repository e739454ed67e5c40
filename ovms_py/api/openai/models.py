"""OpenAI's list of models. It has no field for what a model can do, so those of other servers are added."""

from contextlib import suppress
from typing import Annotated, Literal

from fastapi import Response
from pydantic import Field
from typing_extensions import TypedDict

from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.wire import JsonResponse
from ovms_py.errors import NotFound
from ovms_py.kinds import EMBEDDINGS, SPEECH_TO_TEXT, TEXT, TEXT_TO_SPEECH
from ovms_py.serving.registry import Registry

router = json_router()

# Where LiteLLM's word is not the kind's name, and likewise OpenRouter's for what a model gives.
_MODES = {TEXT: "chat", EMBEDDINGS: "embedding", SPEECH_TO_TEXT: "audio_transcription", TEXT_TO_SPEECH: "audio_speech"}
_OUTPUTS = {TEXT: "text", SPEECH_TO_TEXT: "text", TEXT_TO_SPEECH: "audio"}


class ModelEntry(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    mode: Annotated[str, Field(description="In LiteLLM: chat, embedding, rerank, audio_transcription, audio_speech.")]
    context_length: Annotated[int | None, Field(description="In tokens, as OpenRouter names it.")]
    max_model_len: Annotated[int | None, Field(description="The same, as vLLM names it.")]
    max_input_tokens: Annotated[int | None, Field(description="The same, as Anthropic names it.")]
    architecture: dict[Literal["input_modalities", "output_modalities"], list[str]]
    supported_parameters: Annotated[list[str], Field(description="With `tools` and `reasoning`, if it can parse them.")]
    capabilities: dict[Literal["image_input", "thinking"], dict[Literal["supported"], bool]]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelEntry]


@router.get("/models", response_model=ModelList)
async def list_models(http: HttpRequest) -> Response:
    """The models that are served. None is loaded to tell."""
    registry, models = registry_of(http), []
    for name in registry.names():
        with suppress(NotFound):  # a reload has just removed it
            models.append(await _model(registry, name))
    return JsonResponse(ModelList(object="list", data=models))


@router.get("/models/{name:path}", response_model=ModelEntry)
async def get_model(name: str, http: HttpRequest) -> Response:
    """One model. Its name may hold slashes."""
    return JsonResponse(await _model(registry_of(http), name))


async def _model(registry: Registry, name: str) -> ModelEntry:
    profile, created = await registry.describe(name), registry.created(name)
    kind = profile.kind
    parameters = {
        ("tools", "tool_choice"): profile.tools,
        ("reasoning", "reasoning_effort"): profile.reasoning,
        ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "response_format"): kind.writes_text,
    }
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "OVMS",
        "mode": _MODES.get(kind, kind.name),
        "context_length": profile.context_length,
        "max_model_len": profile.context_length,
        "max_input_tokens": profile.context_length,
        "architecture": {
            "input_modalities": ["audio" if kind.audio == "input" else "text", *["image"] * profile.vision],
            "output_modalities": [_OUTPUTS.get(kind, kind.name)],
        },
        "supported_parameters": [name for names, is_taken in parameters.items() if is_taken for name in names],
        "capabilities": {"image_input": {"supported": profile.vision}, "thinking": {"supported": profile.reasoning}},
    }
