"""Embeddings as OpenAI serves them, and OVMS's tokenize."""

import asyncio
import base64
import struct
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field, field_validator
from typing_extensions import TypedDict

from ovms_py.api import limits
from ovms_py.api.fields import Count, Items, Name
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.wire import JsonResponse, encode, encode_with
from ovms_py.errors import invalid
from ovms_py.processor import Processor
from ovms_py.scoring.models import EmbeddingModel, shortened
from ovms_py.serving.model import Model

router = json_router()

Texts = Annotated[Items[str], Field(min_length=1, max_length=limits.TEXTS)]


class EmbeddingsRequest(RequestModel):
    model: Name
    input: str | Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = Field(None, description="Keep only the first so many, and normalise them again.")

    @field_validator("input", mode="before")
    @classmethod
    def _no_token_ids(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("send text, not token ids. In LangChain, set check_embedding_ctx_length=False")
        return given


class TokenizeRequest(RequestModel):
    model: Name
    text: str | Texts
    add_special_tokens: bool = True
    max_length: int | None = Field(None, ge=1)
    pad_to_max_length: bool = False
    padding_side: Literal["left", "right"] = "right"


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: Sequence[float] | str


class EmbeddingsHead(TypedDict):
    object: Literal["list"]
    model: str
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class Embeddings(EmbeddingsHead):
    data: list[Embedding]


class Tokenized(TypedDict):
    tokens: list[int] | list[list[int]]


@router.post("/embeddings", response_model=Embeddings)
async def embeddings(body: EmbeddingsRequest, http: HttpRequest) -> Response:
    """A vector for each text."""
    async with registry_of(http).use(body.model, EmbeddingModel) as model:
        scored = await model.embed([body.input] if isinstance(body.input, str) else body.input)
    if (body.dimensions or 0) > (size := len(scored.rows[0])):
        raise invalid("dimensions", f"this model's vectors have only {size}")
    rows: Iterable[Sequence[float]] = scored.rows
    if body.dimensions not in (None, size):
        rows = (shortened(row, body.dimensions, normalize=model.settings.normalize) for row in scored.rows)
    # Row by row: encoding them all at once would hold the GIL, and so the event loop, for seconds.
    data = await asyncio.to_thread(
        lambda: b",".join(_embedding(index, row, body.encoding_format) for index, row in enumerate(rows))
    )
    tokens = scored.prompt_tokens
    head = EmbeddingsHead(object="list", model=body.model, usage={"prompt_tokens": tokens, "total_tokens": tokens})
    return JsonResponse(encode_with(head, "data", b"[%b]" % data))


@router.post("/tokenize", response_model=Tokenized)
async def tokenize(body: TokenizeRequest, http: HttpRequest) -> Response:
    """The token ids of a text, or of each of several."""
    async with registry_of(http).use(body.model, Model) as model:
        if model.kind.is_speech:
            raise invalid("model", f"it is for {model.kind.purpose}, and its tokenizer is not served")
        return JsonResponse(await model.tokenizing(lambda: _tokenized(body, model.processor)))


def _tokenized(body: TokenizeRequest, processor: Processor) -> bytes:
    rows = _tokenize(body, processor)
    return encode(Tokenized(tokens=rows[0] if isinstance(body.text, str) else rows))


def _embedding(index: int, row: Sequence[float], encoding: str) -> bytes:
    vector = row if encoding == "float" else base64.b64encode(struct.pack(f"<{len(row)}f", *row)).decode()
    return encode(Embedding(object="embedding", index=index, embedding=vector))


def _tokenize(body: TokenizeRequest, processor: Processor) -> list[list[int]]:
    texts = [body.text] if isinstance(body.text, str) else body.text
    if (length := sum(map(len, texts))) > limits.TOKENIZED_LENGTH:
        raise invalid("text", f"{length} characters are over the limit of {limits.TOKENIZED_LENGTH}")
    rows = [processor.encode(text, add_special_tokens=body.add_special_tokens)[: body.max_length] for text in texts]
    if not body.pad_to_max_length:
        return rows
    length = body.max_length or max(map(len, rows))
    if processor.pad_token is None:
        raise invalid("pad_to_max_length", "this model has no padding token")
    if length * len(rows) > limits.JSON_VALUES:
        raise invalid("max_length", f"padding would give more than {limits.JSON_VALUES} tokens")
    pads = [[processor.pad_token] * (length - len(row)) for row in rows]
    return [pad + row if body.padding_side == "left" else row + pad for row, pad in zip(rows, pads, strict=True)]
