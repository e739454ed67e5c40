"""Ollama's embeddings, by its present route and its older one."""

import asyncio
import time
from typing import Annotated

from fastapi import Response
from pydantic import Field

from ovms_py.api import limits
from ovms_py.api.fields import Items
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.wire import JsonResponse, encode, encode_with
from ovms_py.api.ollama.options import OllamaRequest
from ovms_py.scoring.models import EmbeddingModel, Scored, shortened

router = json_router()


class OllamaEmbed(OllamaRequest):
    input: str | Annotated[Items[str], Field(max_length=limits.TEXTS)] = ""
    truncate: bool = Field(True, description="Cut a text that is too long, instead of refusing it.")
    dimensions: int = Field(0, ge=0, description="Keep only the first so many.")


class OllamaEmbedOne(OllamaRequest):
    prompt: str = ""


@router.post("/embed")
async def ollama_embed(body: OllamaEmbed, http: HttpRequest) -> Response:
    """A vector of length 1 for each text. Without any, loads the model."""
    texts = body.input if isinstance(body.input, list) else [body.input] if body.input else []
    began = time.perf_counter_ns()
    async with registry_of(http).use(body.model, EmbeddingModel, body.keep_alive) as model:
        loaded = time.perf_counter_ns()
        scored = await model.embed(texts, truncate=body.truncate) if texts else Scored([], 0)
    # Row by row: encoding them all at once would hold the GIL, and so the event loop, for seconds.
    rows = await asyncio.to_thread(
        lambda: b",".join(encode(shortened(row, body.dimensions or None)) for row in scored.rows)
    )
    durations = {"total_duration": time.perf_counter_ns() - began, "load_duration": loaded - began}
    fields = {"model": body.model, **durations, "prompt_eval_count": scored.prompt_tokens}
    return JsonResponse(encode_with(fields, "embeddings", b"[%b]" % rows))


@router.post("/embeddings")
async def ollama_embed_one(body: OllamaEmbedOne, http: HttpRequest) -> Response:
    """The vector of one text."""
    async with registry_of(http).use(body.model, EmbeddingModel, body.keep_alive) as model:
        return JsonResponse({"embedding": (await model.embed([body.prompt])).rows[0] if body.prompt else []})
