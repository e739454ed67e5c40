"""Embeddings as OpenAI serves them, reranking as Cohere does, and OVMS's tokenize."""

import asyncio
import base64
import struct
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired

from fastapi import Response
from pydantic import Field, field_validator
from typing_extensions import TypedDict

from ovms_py.api import limits
from ovms_py.api.fields import Items, Name
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.wire import JsonResponse, encode, encode_with
from ovms_py.errors import invalid
from ovms_py.processor import Processor
from ovms_py.scoring.models import EmbeddingModel, RerankModel
from ovms_py.serving.model import Model

router = json_router()

Texts = Annotated[Items[str], Field(min_length=1, max_length=limits.TEXTS)]


class EmbeddingsRequest(RequestModel):
    model: Name
    input: str | Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Accepted only if it is the model's own size.")

    @field_validator("input", mode="before")
    @classmethod
    def _no_token_ids(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("send text, not token ids. In LangChain, set check_embedding_ctx_length=False")
        return given


class Document(RequestModel):
    text: str


class RerankRequest(RequestModel):
    model: Name
    query: str
    documents: Items[str | Document] = Field(min_length=1, max_length=limits.TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False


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


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[Literal["text"], str]]


class Ranking(TypedDict):
    results: list[Ranked]


class Tokenized(TypedDict):
    tokens: list[int] | list[list[int]]


@router.post("/embeddings", response_model=Embeddings)
async def embeddings(body: EmbeddingsRequest, http: HttpRequest) -> Response:
    """A vector for each text."""
    async with registry_of(http).use(body.model, EmbeddingModel) as model:
        scored = await model.embed([body.input] if isinstance(body.input, str) else body.input)
    if body.dimensions not in (None, len(scored.rows[0])):
        raise invalid("dimensions", f"this model's vectors have {len(scored.rows[0])} and cannot be resized")
    # Row by row: encoding them all at once would hold the GIL, and so the event loop, for seconds.
    data = await asyncio.to_thread(
        lambda: b",".join(_embedding(index, row, body.encoding_format) for index, row in enumerate(scored.rows))
    )
    tokens = scored.prompt_tokens
    head = EmbeddingsHead(object="list", model=body.model, usage={"prompt_tokens": tokens, "total_tokens": tokens})
    return JsonResponse(encode_with(head, "data", b"[%b]" % data))


@router.post("/rerank", response_model=Ranking)
async def rerank(body: RerankRequest, http: HttpRequest) -> Response:
    """The documents, most relevant to the query first."""
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    async with registry_of(http).use(body.model, RerankModel) as model:
        scored = await model.rerank(body.query, texts)
    results = [Ranked(index=index, relevance_score=row[0]) for index, row in enumerate(scored.rows)]
    results = sorted(results, key=lambda result: -result["relevance_score"])[: body.top_n]
    if body.return_documents:
        for result in results:
            result["document"] = {"text": texts[result["index"]]}
    return JsonResponse(Ranking(results=results))


@router.post("/tokenize", response_model=Tokenized)
async def tokenize(body: TokenizeRequest, http: HttpRequest) -> Response:
    """The token ids of a text, or of each of several."""
    async with registry_of(http).use(body.model, Model) as model:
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
