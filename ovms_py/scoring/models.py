"""Loaded models that embed or rank texts."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ovms_py.engine.protocol import Embed, Rerank, Scores, Task
from ovms_py.engine.scheduler import Delivery, Job
from ovms_py.errors import RequestError
from ovms_py.kinds import EMBEDDINGS, RERANK
from ovms_py.memory import MemoryShare
from ovms_py.scoring.inputs import EmbedderInputs, RerankerInputs
from ovms_py.serving.metrics import RequestMeter
from ovms_py.serving.model import Model


@dataclass(frozen=True)
class Scored:
    rows: list[Sequence[float]]
    prompt_tokens: int


class _ScoringModel(Model):
    async def _score(self, encode: Callable[[], Sequence[Embed | Rerank]]) -> Scored:
        with RequestMeter(self.settings.name, stream=False) as meter:
            self.engine.available().check_queue()
            tasks = await self.tokenizing(encode)
            meter.accept(tokens := sum(len(row) for task in tasks for row in task.ids))
            rows: list[Sequence[float]] = []
            # One batch at a time, so that other requests get their turn in between.
            for task in tasks:
                rows += await self._run(task, is_first=not rows)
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


class EmbeddingModel(_ScoringModel):
    kind = EMBEDDINGS

    async def start(self, memory: MemoryShare) -> None:
        self._inputs = await asyncio.to_thread(EmbedderInputs, self.settings, self.processor)
        await super().start(memory)
        self._inputs.fixed_length = self.engine.scheduler.limits.max_prompt

    async def embed(self, texts: Sequence[str], *, truncate: bool | None = None) -> Scored:
        """`truncate` overrides the model's setting."""
        cuts = self.settings.truncate if truncate is None else truncate
        return await self._score(lambda: self._inputs.tasks(texts, truncate=cuts))


class RerankModel(_ScoringModel):
    kind = RERANK

    async def start(self, memory: MemoryShare) -> None:
        self._inputs = await asyncio.to_thread(RerankerInputs, self.settings, self.processor)
        await super().start(memory)
        self._inputs.fixed_length = self.engine.scheduler.limits.max_prompt

    async def rerank(self, query: str, documents: Sequence[str]) -> Scored:
        return await self._score(lambda: self._inputs.tasks(query, documents))
