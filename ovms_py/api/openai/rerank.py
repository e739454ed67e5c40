"""Reranking, as Cohere, Jina and Text Embeddings Inference (TEI) serve it. Their requests differ in a few fields."""

import math
import sys
from typing import Literal, NotRequired

from fastapi import Response
from pydantic import Field
from typing_extensions import TypedDict

from ovms_py.api import limits
from ovms_py.api.fields import Count, Items, Name
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.wire import JsonResponse
from ovms_py.errors import NotFound, invalid
from ovms_py.kinds import RERANK
from ovms_py.scoring.models import RerankModel
from ovms_py.serving.registry import Registry

router = json_router()


class Document(RequestModel):
    text: str


class RerankRequest(RequestModel):
    model: Name | None = Field(None, description="May be left out if only one reranker is served.")
    query: str
    documents: Items[str | Document] = Field([], max_length=limits.TEXTS)
    top_n: Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: Count | None = Field(None, description="Read only the start of each document.")
    max_chunks_per_doc: Count | None = Field(None, description="Score only the first chunks of each document.")
    texts: Items[str] = Field([], max_length=limits.TEXTS, description="TEI's name for documents. It gets TEI's reply.")
    return_text: bool = Field(False, description="TEI's name for return_documents.")
    raw_scores: bool = Field(False, description="Logits, in place of probabilities.")


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[Literal["text"], str]]


class Ranking(TypedDict):
    model: str
    results: list[Ranked]
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class TeiRanked(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


@router.post("/rerank", response_model=Ranking | list[TeiRanked])
async def rerank(body: RerankRequest, http: HttpRequest) -> Response:
    """The documents, most relevant to the query first. A long one is split, and gets its best chunk's score."""
    texts = [document if isinstance(document, str) else document.text for document in body.documents] or body.texts
    if not texts:
        raise invalid("documents", "give at least one, either here or in texts")
    name = body.model or _only_reranker(registry_of(http))
    async with registry_of(http).use(name, RerankModel) as model:
        scored = await model.rerank(
            body.query, texts, most_tokens=body.max_tokens_per_doc, most_chunks=body.max_chunks_per_doc
        )
    scores = [_logit(score) if body.raw_scores else score for (score,) in scored.rows]
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
    echoes = body.return_documents or body.return_text
    if not body.documents:  # a client that serves several APIs may send both
        ranks = [TeiRanked(index=index, score=scores[index]) for index in best]
        return JsonResponse([rank | {"text": texts[rank["index"]]} for rank in ranks] if echoes else ranks)
    results = [Ranked(index=index, relevance_score=scores[index]) for index in best]
    if echoes:
        results = [result | {"document": {"text": texts[result["index"]]}} for result in results]
    tokens = scored.prompt_tokens
    return JsonResponse(Ranking(model=name, results=results, usage={"prompt_tokens": tokens, "total_tokens": tokens}))


def _only_reranker(registry: Registry) -> str:
    """TEI serves one model, so its clients name none."""
    names = [name for name, slot in registry.slots.items() if slot.settings.kind == RERANK]
    if not names:
        served = ", ".join(registry.names()) or "none"
        raise NotFound(f"No model is for reranking. Served here: {served}.", param="model", code="model_not_found")
    if len(names) > 1:
        raise invalid("model", f"name one of {', '.join(names)}, or serve only one reranker")
    return names[0]


def _logit(probability: float) -> float:
    return math.log(max(probability, sys.float_info.min) / max(1 - probability, sys.float_info.epsilon))
