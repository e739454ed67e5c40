"""Embedding and reranking models."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from openvino_genai import TextEmbeddingPipeline, TextRerankPipeline

from ovms_py.engine.genai import devices, embedder_positions, reranker_padding
from ovms_py.engine.genai.fixed_shape import fixed_copy
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import BATCH, Embed, Failure, Limits, Rerank, Scores, Task
from ovms_py.errors import SetupError
from ovms_py.settings import ModelSettings

logger = logging.getLogger(__name__)

_POOLING = {"CLS": "CLS", "MEAN": "MEAN", "LAST": "LAST_TOKEN"}
_USUAL_FIXED_LENGTH = 1024  # tokens, as for a language model on an NPU


class _Scorer(ABC):
    limits: Limits
    _together: int  # how many texts the pipeline gets at once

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

    def _batches(self, texts: Sequence[str]) -> Iterator[Sequence[str]]:
        return (texts[at : at + self._together] for at in range(0, len(texts), self._together))


class Embedder(_Scorer):
    def __init__(self, model: ModelSettings, device: str, context_length: int | None) -> None:
        pooling = getattr(TextEmbeddingPipeline.PoolingType, _POOLING[model.pooling or "CLS"])
        # Whatever the tokenizer prefers: the engine gives no positions, and pools as if each text began its row.
        config = TextEmbeddingPipeline.Config(pooling_type=pooling, normalize=model.normalize, padding_side="right")
        config.max_length = context_length
        on_npu, fixed = devices.runs_on_npu(device), None
        self._together = 1 if on_npu else BATCH
        try:
            self._start(model, device, config)
        except RuntimeError as error:
            if not on_npu:
                raise
            # The engine adapts only the architectures that it knows, and only for a device named just NPU.
            fixed = config.max_length = _fixed_length(model, context_length)
            config.batch_size, config.pad_to_max_length = 1, True
            logger.info("%s pads each text to %d tokens, since without that: %s", model.name, fixed, cause(error))
            self._start(model, device, config)
        self.limits = Limits(device, "scoring", max_prompt=fixed)

    def score(self, task: Task) -> Scores:
        assert isinstance(task, Embed)
        return Scores([row for batch in self._batches(task.texts) for row in self._pipeline.embed_documents(batch)])

    def _start(self, model: ModelSettings, device: str, config: TextEmbeddingPipeline.Config) -> None:
        self._pipeline = TextEmbeddingPipeline(
            embedder_positions.servable(model), device, config, **model.plugin_config
        )
        self.score(Embed(["trial"]))


class Reranker(_Scorer):
    def __init__(self, model: ModelSettings, device: str, context_length: int | None) -> None:
        side = reranker_padding.padding_side(model.path)
        fixed = _fixed_length(model, context_length) if devices.runs_on_npu(device) else None
        if fixed and not side:
            raise SetupError(
                f"{model.name} cannot run on an NPU, which needs its texts padded: its tokenizer and its config.json "
                "name different padding tokens, so padding would change its scores. Use a CPU or a GPU."
            )
        self._together = BATCH if side and not fixed else 1
        config = TextRerankPipeline.Config(top_n=BATCH, padding_side=side or "right")
        config.max_length, config.pad_to_max_length = fixed or context_length, True if fixed else None
        with fixed_copy(model.path, fixed) if fixed else nullcontext(model.path) as folder:
            self._pipeline = TextRerankPipeline(folder, device, config, **model.plugin_config)
            self.score(Rerank("trial", ["trial"]))
        self.limits = Limits(device, "scoring", max_prompt=fixed)

    def score(self, task: Task) -> Scores:
        assert isinstance(task, Rerank)
        batches = self._batches(task.documents)
        return Scores([[score] for batch in batches for _, score in sorted(self._pipeline.rerank(task.query, batch))])


def _fixed_length(model: ModelSettings, context_length: int | None) -> int:
    """Every text costs as much as one of this length, so a long context is used only if it is asked for."""
    return min(filter(None, (context_length, model.max_context or _USUAL_FIXED_LENGTH)))
