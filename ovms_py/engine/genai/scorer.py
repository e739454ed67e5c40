"""Embedding and reranking models."""

from abc import ABC, abstractmethod

from openvino_genai import TextEmbeddingPipeline, TextRerankPipeline

from ovms_py.engine.genai import reranker_padding
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import BATCH, Embed, Failure, Limits, Rerank, Scores, Task
from ovms_py.settings import ModelSettings

_POOLING = {"CLS": "CLS", "MEAN": "MEAN", "LAST": "LAST_TOKEN"}


class _Scorer(ABC):
    limits: Limits

    @abstractmethod
    def score(self, task: Task) -> Scores: ...

    def serve(self, link: Link) -> None:
        while True:
            link.wait_for_work()
            job, task = link.take()
            try:
                link.send((job, self.score(task)))
            except RuntimeError as error:
                link.send((job, Failure(f"The engine failed on this request: {cause(error)}")))


class Embedder(_Scorer):
    def __init__(self, model: ModelSettings, device: str, context_length: int | None) -> None:
        pooling = getattr(TextEmbeddingPipeline.PoolingType, _POOLING[model.pooling or "CLS"])
        # Whatever the tokenizer prefers: the engine gives no positions, and pools as if each text began its row.
        config = TextEmbeddingPipeline.Config(pooling_type=pooling, normalize=model.normalize, padding_side="right")
        config.max_length = context_length
        self._pipeline = TextEmbeddingPipeline(model.path, device, config, **model.plugin_config)
        self.score(Embed(["trial"]))
        self.limits = Limits(device, "scoring")

    def score(self, task: Task) -> Scores:
        assert isinstance(task, Embed)
        return Scores(self._pipeline.embed_documents(task.texts))


class Reranker(_Scorer):
    def __init__(self, model: ModelSettings, device: str, context_length: int | None) -> None:
        side = reranker_padding.padding_side(model.path)
        self._together = BATCH if side else 1
        config = TextRerankPipeline.Config(top_n=BATCH, padding_side=side or "right")
        config.max_length = context_length
        self._pipeline = TextRerankPipeline(model.path, device, config, **model.plugin_config)
        self.score(Rerank("trial", ["trial"]))
        self.limits = Limits(device, "scoring")

    def score(self, task: Task) -> Scores:
        assert isinstance(task, Rerank)
        batches = (task.documents[at : at + self._together] for at in range(0, len(task.documents), self._together))
        return Scores([[score] for batch in batches for _, score in sorted(self._pipeline.rerank(task.query, batch))])
