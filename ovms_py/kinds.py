"""The kinds of model. This is data only: each process has its own table from a kind to its code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VISION_EXPORT_TASK = "image-text-to-text"
# Models that bring their own code describe their image encoder under other keys.
_VISION_KEYS = ("vision_config", "img_processor", "mm_vision_tower", "vision_lora")


def describes_eagle3(config: Mapping[str, Any]) -> bool:
    """An EAGLE3 draft is one layer that reads another model's hidden states, and uses its tokenizer and embeddings."""
    is_unnamed = config.get("architectures") == ["LlamaForCausalLM"] and "draft_vocab_size" in config
    return is_unnamed or "eagle3" in str(config.get("architectures")).lower()


def describes_vision(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is that of a vision-language model."""
    return any(config.get(key) for key in _VISION_KEYS) or "vision_config" in (config.get("thinker_config") or ())


@dataclass(frozen=True)
class Kind:
    name: str  # as --task takes it
    purpose: str  # for people
    recognises: Callable[[Path, str, str], bool]  # given its folder, its name and its architecture
    export_task: str  # optimum's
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
    export_task="text-classification",
    route="rerank",
    example={"query": "pets", "documents": ["A cat.", "A car."]},
)
EMBEDDINGS = Kind(
    "embeddings",
    "embeddings",
    _is_embedder,
    export_task="feature-extraction",
    route="embeddings",
    example={"input": "Hello!"},
)
TEXT = Kind(
    "text_generation",
    "text generation",
    _is_any_other,
    export_task="text-generation-with-past",
    route="chat/completions",
    example={"messages": [{"role": "user", "content": "Hello!"}]},
    writes_text=True,
)
KINDS = {kind.name: kind for kind in (RERANK, EMBEDDINGS, TEXT)}  # a folder is of the first that recognises it
