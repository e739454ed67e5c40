"""The kinds of model that are served. A new kind is a row here, and the code that the row names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VISION_EXPORT_TASK = "image-text-to-text"
# Models that bring their own code describe their image encoder under other keys.
_VISION_KEYS = ("vision_config", "img_processor", "mm_vision_tower", "vision_lora")


def describes_vision(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is that of a vision-language model."""
    return any(config.get(key) for key in _VISION_KEYS) or "vision_config" in (config.get("thinker_config") or ())


@dataclass(frozen=True)
class Kind:
    """Code is named as `module:attribute`, because each process imports only its own part of a row."""

    name: str  # as --task takes it
    purpose: str  # for people
    recognises: Callable[[Path, str, str], bool]  # given its folder, its name and its architecture
    calculator: str  # its node in graph.pbtxt
    export_task: str  # optimum's
    source_class: str  # transformers'
    reference: str  # computes samples with the source of a conversion
    proof: str  # compares the conversion with those
    backend: str  # loads it in the worker
    service: str  # answers for it in the server
    route: str
    example: Mapping[str, Any] = field(compare=False)  # a body for that route
    writes_text: bool = False

    def task_for(self, config: Mapping[str, Any]) -> str:
        """optimum's task for a model of this kind, given the config that optimum is shown."""
        return VISION_EXPORT_TASK if self.writes_text and describes_vision(config) else self.export_task


# Rerankers and embedders that were tuned from a language model keep its architecture, so the name counts too.
def _is_reranker(folder: Path, name: str, architecture: str) -> bool:
    return architecture.endswith("ForSequenceClassification") or "rerank" in name.lower()


def _is_embedder(folder: Path, name: str, architecture: str) -> bool:
    has_no_head = architecture.endswith(("Model", "ForMaskedLM")) and not architecture.endswith("LMHeadModel")
    is_bare = has_no_head and not (folder / "generation_config.json").exists()
    return is_bare or (folder / "modules.json").exists() or "embedding" in name.lower()


def _is_any_other(folder: Path, name: str, architecture: str) -> bool:  # no lambda: a Kind is pickled
    return True


RERANK = Kind(
    "rerank",
    "reranking",
    _is_reranker,
    calculator="ovms_py.repository.calculators:RERANK",
    export_task="text-classification",
    source_class="AutoModelForSequenceClassification",
    reference="ovms_py.repository.export.reference:scores",
    proof="ovms_py.repository.export.proof:scores",
    backend="ovms_py.engine.genai.scorer:Reranker",
    service="ovms_py.scoring.scoring_model:RerankModel",
    route="rerank",
    example={"query": "pets", "documents": ["A cat.", "A car."]},
)
EMBEDDINGS = Kind(
    "embeddings",
    "embeddings",
    _is_embedder,
    calculator="ovms_py.repository.calculators:EMBEDDINGS",
    export_task="feature-extraction",
    source_class="AutoModel",
    reference="ovms_py.repository.export.reference:vectors",
    proof="ovms_py.repository.export.proof:vectors",
    backend="ovms_py.engine.genai.scorer:Embedder",
    service="ovms_py.scoring.scoring_model:EmbeddingModel",
    route="embeddings",
    example={"input": "Hello!"},
)
TEXT = Kind(
    "text_generation",
    "text generation",
    _is_any_other,
    calculator="ovms_py.repository.calculators:TEXT",
    export_task="text-generation-with-past",
    source_class="AutoModelForCausalLM",
    reference="ovms_py.repository.export.reference:next_tokens",
    proof="ovms_py.repository.export.proof:next_tokens",
    backend="ovms_py.engine.genai.loading:language_backend",
    service="ovms_py.text.language_model:LanguageModel",
    route="chat/completions",
    example={"messages": [{"role": "user", "content": "Hello!"}]},
    writes_text=True,
)
KINDS = {kind.name: kind for kind in (RERANK, EMBEDDINGS, TEXT)}  # a folder is of the first that recognises it
