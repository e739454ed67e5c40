"""Embedding and reranking models."""

from openvino_genai import TextEmbeddingPipeline, TextRerankPipeline

from ovms_py.engine.genai import reranker_kind
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import BATCH, Embed, Failure, Limits, Rerank, Scores, Task
from ovms_py.settings import ModelSettings

_POOLING = {"CLS": "CLS", "MEAN": "MEAN", "LAST": "LAST_TOKEN"}


class Retrieval:
    def __init__(self, model: ModelSettings, device: str, context_length: int | None) -> None:
        length = {"max_length": context_length} if context_length else {}
        if model.task == "embeddings":
            pooling = getattr(TextEmbeddingPipeline.PoolingType, _POOLING[model.pooling or "CLS"])
            # Whatever the tokenizer prefers: the engine gives no positions, and pools as if each text began its row.
            config = TextEmbeddingPipeline.Config(
                pooling_type=pooling, normalize=model.normalize, padding_side="right", **length
            )
            self._embedder = TextEmbeddingPipeline(model.path, device, config, **model.plugin_config)
            self.score(Embed(["trial"]))
        else:
            side = reranker_kind.padding_side(model.path)
            self._together = BATCH if side else 1
            ranking = TextRerankPipeline.Config(top_n=BATCH, padding_side=side or "right", **length)
            self._reranker = TextRerankPipeline(model.path, device, ranking, **model.plugin_config)
            self.score(Rerank("trial", ["trial"]))
        self.limits = Limits(device, "retrieval")

    def serve(self, link: Link) -> None:
        while True:
            link.wait_for_work()
            job, task = link.take()
            try:
                link.send((job, self.score(task)))
            except RuntimeError as error:
                link.send((job, Failure(f"The engine failed on this request: {cause(error)}")))

    def score(self, task: Task) -> Scores:
        if isinstance(task, Embed):
            return Scores(self._embedder.embed_documents(task.texts))
        assert isinstance(task, Rerank)
        batches = (task.documents[at : at + self._together] for at in range(0, len(task.documents), self._together))
        return Scores([[score] for batch in batches for _, score in sorted(self._reranker.rerank(task.query, batch))])
