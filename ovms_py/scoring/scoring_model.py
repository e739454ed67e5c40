"""Loaded models that embed or rank texts."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ovms_py.engine.protocol import BATCH, Embed, Rerank, Scores, Task
from ovms_py.engine.scheduler import Delivery, Job
from ovms_py.engine.snapshot import Origin
from ovms_py.errors import InvalidRequest, RequestError
from ovms_py.kinds import EMBEDDINGS, RERANK
from ovms_py.serving.metrics import RequestMeter
from ovms_py.serving.model import Model


@dataclass(frozen=True)
class Scored:
    rows: list[Sequence[float]]
    prompt_tokens: int


class _ScoringModel(Model):
    _fixed_length: int | None = None  # of every text, on an NPU

    async def start(self, origin: Origin) -> None:
        await super().start(origin)
        self._fixed_length = self.engine.scheduler.limits.max_prompt

    async def _score(
        self,
        texts: Sequence[str],
        task: Callable[[Sequence[str]], Task],
        *,
        param: str,
        beside: str = "",
        truncate: bool | None = None,
    ) -> Scored:
        with RequestMeter(self.settings.name, stream=False) as meter:
            self.engine.available().check_room()
            tokens = await self.tokenizing(lambda: self._count_tokens(texts, param, beside, truncate))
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

    def _count_tokens(self, texts: Sequence[str], param: str, beside: str, truncate: bool | None = None) -> int:
        """Also refuses a text that the model would silently cut. `beside` shares the context with each."""
        cuts = self.settings.truncate if truncate is None else truncate
        shared = self._length(beside, "query", "query", cuts) - 1 if beside else 0
        return sum(self._length(text, f"{param}[{index}]", param, cuts, shared) for index, text in enumerate(texts))

    def _length(self, text: str, label: str, param: str, cuts: bool, shared: int = 0) -> int:
        """How many tokens the model will read of `text` and of the `shared` ones."""
        limit = self._fixed_length or self.dialect.context_length
        if limit and self.dialect.is_huge(text):
            size = f"has {len(text)} characters"
        else:
            tokens = shared + len(self.dialect.encode(text, add_special_tokens=True))
            if not limit or tokens <= limit:
                return tokens
            size = f"takes {tokens} tokens"
        if cuts:
            return limit
        cause = "" if limit == self.dialect.context_length else " on an NPU, unless --max_context raises it"
        raise InvalidRequest(
            f"{label} {size}, but this model's maximum context length is {limit}{cause}. "
            + ("Shorten it." if self.settings.truncate else "Shorten it, or serve the model with --truncate true."),
            param=param,
            code="context_length_exceeded",
        )


class EmbeddingModel(_ScoringModel):
    kind = EMBEDDINGS

    async def embed(self, texts: Sequence[str], *, truncate: bool | None = None) -> Scored:
        """`truncate` overrides the model's setting."""
        return await self._score(texts, Embed, param="input", truncate=truncate)


class RerankModel(_ScoringModel):
    kind = RERANK

    async def rerank(self, query: str, documents: Sequence[str]) -> Scored:
        return await self._score(documents, lambda batch: Rerank(query, batch), param="documents", beside=query)
