"""Loaded models that embed or rank texts."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

from ovms_py.engine.protocol import Embed, Rerank, Scores
from ovms_py.kinds import EMBEDDINGS, RERANK
from ovms_py.memory import MemoryShare
from ovms_py.scoring.inputs import EmbedderInputs, RerankerInputs
from ovms_py.serving.metrics import RequestMeter
from ovms_py.serving.model import Model


@dataclass(frozen=True)
class Scored:
    rows: list[Sequence[float]]
    prompt_tokens: int


def shortened(vector: Sequence[float], size: int | None, *, normalize: bool = True) -> list[float]:
    """Its first `size` numbers, scaled to length 1 again."""
    length = math.hypot(*vector[:size]) if normalize else 1.0
    return [value / (length or 1.0) for value in vector[:size]]


class _ScoringModel(Model):
    @contextmanager
    def _request(self) -> Iterator[RequestMeter]:
        with RequestMeter(self.settings.name, stream=False) as meter:
            self.engine.available().check_queue()
            yield meter

    async def _score(self, tasks: Sequence[Embed | Rerank], meter: RequestMeter) -> Scored:
        meter.accept(tokens := sum(len(row) for task in tasks for row in task.ids))
        rows: list[Sequence[float]] = []
        # One batch at a time, so that other requests get their turn in between.
        for task in tasks:
            scores = await self.run(task, is_first=not rows)
            assert isinstance(scores, Scores)
            rows += scores.rows
        return Scored(rows, tokens)


class EmbeddingModel(_ScoringModel):
    kind = EMBEDDINGS

    async def start(self, memory: MemoryShare) -> None:
        self._inputs = await asyncio.to_thread(EmbedderInputs, self.settings, self.processor)
        await super().start(memory)
        self._inputs.fixed_length = self.engine.scheduler.limits.max_prompt

    async def embed(self, texts: Sequence[str], *, truncate: bool | None = None) -> Scored:
        """`truncate` overrides the model's setting."""
        cuts = self.settings.truncate if truncate is None else truncate
        with self._request() as meter:
            return await self._score(await self.tokenizing(lambda: self._inputs.tasks(texts, truncate=cuts)), meter)


class RerankModel(_ScoringModel):
    kind = RERANK

    async def start(self, memory: MemoryShare) -> None:
        self._inputs = await asyncio.to_thread(RerankerInputs, self.settings, self.processor)
        await super().start(memory)
        self._inputs.fixed_length = self.engine.scheduler.limits.max_prompt

    async def rerank(
        self, query: str, documents: Sequence[str], *, most_tokens: int | None = None, most_chunks: int | None = None
    ) -> Scored:
        """Each document gets the score of its best chunk. The two limits are for each document."""
        with self._request() as meter:
            tasks, owners = await self.tokenizing(
                lambda: self._inputs.tasks(query, documents, most_tokens, most_chunks)
            )
            scored = await self._score(tasks, meter)
        by_document = groupby(zip(owners, scored.rows, strict=True), key=lambda pair: pair[0])
        return Scored([[max(row[0] for _, row in chunks)] for _, chunks in by_document], scored.prompt_tokens)
