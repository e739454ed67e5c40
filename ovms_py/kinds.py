"""The kinds of model. This is data only: each process has its own table from a kind to its code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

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


def describes_whisper(config: Mapping[str, Any]) -> bool:
    """A classifier of sounds may have Whisper's encoder, and its model_type."""
    return config.get("model_type") == "whisper" and not architecture_in(config).endswith("Classification")


def describes_kokoro(config: Mapping[str, Any]) -> bool:
    """Its makers' config.json names neither an architecture nor a model_type."""
    is_named = config.get("model_type") in ("kokoro", "style_text_to_speech_2") or "Kokoro" in architecture_in(config)
    return is_named or {"istftnet", "plbert"} <= config.keys()


def describes_speecht5(config: Mapping[str, Any]) -> bool:
    return architecture_in(config) == "SpeechT5ForTextToSpeech"


def architecture_in(config: Mapping[str, Any]) -> str:
    """The name of its class in transformers, such as LlamaForCausalLM. Empty if the config has none."""
    architectures = config.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""


@dataclass(frozen=True)
class Kind:
    name: str  # as --task takes it
    purpose: str  # for people
    recognises: Callable[[Path, str, Mapping[str, Any]], bool]  # given its folder, its name and its config.json
    export_task: str  # optimum's
    route: str
    example: Mapping[str, Any] = field(compare=False)  # a body for that route
    writes_text: bool = False  # token by token, after a prompt
    audio: Literal["input", "output"] | None = None

    @property
    def is_speech(self) -> bool:
        """Then its pipeline does its own tokenizing, and the server has no Processor for it."""
        return self.audio is not None

    def task_for(self, config: Mapping[str, Any]) -> str:
        """optimum's task for a model of this kind, given the config that optimum is shown."""
        return VISION_EXPORT_TASK if self.writes_text and describes_vision(config) else self.export_task


# Rerankers and embedders that were tuned from a language model keep its architecture, so the name counts too.
def _is_reranker(folder: Path, name: str, config: Mapping[str, Any]) -> bool:
    return architecture_in(config).endswith("ForSequenceClassification") or "rerank" in name.lower()


def _is_embedder(folder: Path, name: str, config: Mapping[str, Any]) -> bool:
    architecture = architecture_in(config)
    has_no_head = architecture.endswith(("Model", "ForMaskedLM")) and not architecture.endswith("LMHeadModel")
    is_bare = has_no_head and not (folder / "generation_config.json").exists()
    return is_bare or (folder / "modules.json").exists() or "embedding" in name.lower()


def _is_transcriber(folder: Path, name: str, config: Mapping[str, Any]) -> bool:
    return describes_whisper(config)


def _is_synthesizer(folder: Path, name: str, config: Mapping[str, Any]) -> bool:
    return describes_kokoro(config) or describes_speecht5(config)


def _is_any_other(folder: Path, name: str, config: Mapping[str, Any]) -> bool:  # no lambda: a Kind is pickled
    return True


TEXT_TO_SPEECH = Kind(
    "text2speech",
    "speech synthesis",
    _is_synthesizer,
    export_task="text-to-audio-with-past",
    route="audio/speech",
    example={"input": "Hello!"},
    audio="output",
)
SPEECH_TO_TEXT = Kind(
    "speech2text",
    "transcription",
    _is_transcriber,
    export_task="automatic-speech-recognition-with-past",
    route="audio/transcriptions",
    example={"file": "@speech.wav"},
    audio="input",
)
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
# A folder is of the first that recognises it.
KINDS = {kind.name: kind for kind in (TEXT_TO_SPEECH, SPEECH_TO_TEXT, RERANK, EMBEDDINGS, TEXT)}
