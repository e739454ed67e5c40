"""Loaded models that embed or rank texts."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ovms_py.engine.messages import BATCH, Embed, Rerank, Scores, Task
from ovms_py.engine.scheduler import Delivery, Job
from ovms_py.errors import InvalidRequest, RequestError
from ovms_py.metrics import RequestMeter
from ovms_py.model import Model


@dataclass(frozen=True)
class Scored:
    rows: list[Sequence[float]]
    prompt_tokens: int


class _RetrievalModel(Model):
    async def _score(
        self, texts: Sequence[str], task: Callable[[Sequence[str]], Task], *, param: str, beside: str = ""
    ) -> Scored:
        with RequestMeter(self.settings.name, stream=False) as meter:
            self.engine.available().check_room()
            tokens = await self.tokenizing(lambda: self._count_tokens(texts, param, beside))
            meter.accept(tokens)
            rows: list[Sequence[float]] = []
            # One batch at a time, so that other requests get their turn in between.
            for start in range(0, len(texts), BATCH):
                rows += await self._run(task(texts[start : start + BATCH]), is_first=not start)
            return Scored(rows, tokens)

    async def _run(self, task: Task, *, is_first: bool) -> Sequence[Sequence[float]]:
        outputs: asyncio.Queue[Delivery] = asyncio.Queue()
        scheduler, job = self.engine.available(), Job(task, outputs.put_nowait)
        (scheduler.submit if is_first else scheduler.enqueue)(job)
        try:
            output = await outputs.get()
        finally:
            scheduler.cancel(job)
        if isinstance(output, RequestError):
            raise output
        assert isinstance(output, Scores)
        return output.rows

    def _count_tokens(self, texts: Sequence[str], param: str, beside: str) -> int:
        """Also refuses a text that the model would silently cut. `beside` shares the context with each."""
        limit, total = self.dialect.context_length, 0
        shared = len(self.dialect.encode(beside, add_special_tokens=True)) - 1 if beside else 0
        for index, text in enumerate(texts):
            tokens = shared + len(self.dialect.encode(text, add_special_tokens=True))
            if limit and tokens > limit and not self.settings.truncate:
                raise InvalidRequest(
                    f"{param}[{index}] takes {tokens} tokens, but this model's maximum context length is {limit}. "
                    "Shorten it, or serve the model with --truncate true.",
                    param=param,
                    code="context_length_exceeded",
                )
            total += min(tokens, limit or tokens)
        return total


class EmbeddingModel(_RetrievalModel):
    purpose = "embeddings"

    async def embed(self, texts: Sequence[str]) -> Scored:
        return await self._score(texts, Embed, param="input")


class RerankModel(_RetrievalModel):
    purpose = "reranking"

    async def rerank(self, query: str, documents: Sequence[str]) -> Scored:
        return await self._score(documents, lambda batch: Rerank(query, batch), param="documents", beside=query)
