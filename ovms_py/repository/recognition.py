"""What kind of model a folder holds."""

import re
from pathlib import Path
from typing import Literal

from ovms_py.errors import SetupError
from ovms_py.kinds import KINDS, Kind, describes_vision
from ovms_py.text_files import read_json

GGUF_START_BYTES = 2**16  # writers put the architecture first

_GGUF_ARCHITECTURES = ("llama", "qwen2", "qwen3")  # all that openvino-genai builds from a GGUF file
_GGUF_ARCHITECTURE = re.compile(rb"general\.architecture\x08\0{3}(.)\0{7}", re.DOTALL)  # then a text of that length
_OTHER_KINDS = {
    "model_index.json": "an image generation model",
    "openvino_encoder_model.xml": "a speech or other encoder-decoder model",
}
Pooling = Literal["CLS", "LAST", "MEAN"]
# sentence-transformers once had a switch for each mode, and now names the mode.
_POOLING: dict[Pooling, tuple[str, str]] = {
    "CLS": ("pooling_mode_cls_token", "cls"),
    "LAST": ("pooling_mode_lasttoken", "lasttoken"),
    "MEAN": ("pooling_mode_mean_tokens", "mean"),
}


class NotServed(SetupError):
    """OVMS serves this, and ovms-py does not."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}. Only text generation, embeddings and rerank are served here; keep OVMS for it.")


def refuse_other_kinds(label: object, file_names: set[str]) -> None:
    for marker, kind in _OTHER_KINDS.items():
        if marker in file_names:
            raise NotServed(f"{label} is {kind}")


def refuse_other_pipelines(pipeline_type: str | None) -> None:
    if pipeline_type == "OMNI":
        raise NotServed("Pipeline type OMNI is for models that speak")


def refuse_other_architectures(label: object, folder: Path) -> None:
    """For a model that is not exported yet, of which only the description says what it is."""
    if read_json(folder / "config.json").get("is_encoder_decoder"):
        raise NotServed(f"{label} is a speech or other encoder-decoder model")


def refuse_vision_scorer(label: object, folder: Path, kind: Kind) -> None:
    if describes_vision(read_json(folder / "config.json")):
        raise SetupError(f"{label} is a vision model for {kind.purpose}. Only those that write text are served.")


def refuse_unreadable_gguf(label: object, start: bytes) -> None:
    """`start` is the first bytes of the file."""
    if found := _GGUF_ARCHITECTURE.search(start):
        architecture = start[found.end() :][: ord(found[1])].decode(errors="replace")
        if architecture not in _GGUF_ARCHITECTURES:
            raise SetupError(
                f"{label} has the architecture {architecture!r}, and the engine reads GGUF files only of "
                f"{', '.join(_GGUF_ARCHITECTURES)}.\nPull the model's PyTorch or OpenVINO weights instead."
            )


def refuse_causal_reranker(label: object, folder: Path) -> None:
    """Its authors score it by the logits of certain words after a prompt of their own, and no file says which."""
    if (architecture := _architecture(folder)).endswith(("ForCausalLM", "LMHeadModel")):
        raise SetupError(
            f"{label} is a {architecture}, which has no scoring head: converted for rerank, it would score at random.\n"
            "Choose a reranker that is published for sequence classification, or pull this with --task text_generation."
        )


def _architecture(folder: Path) -> str:
    architectures = read_json(folder / "config.json").get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""


def recognise(folder: Path, name: str) -> Kind:
    architecture = _architecture(folder)
    return next(kind for kind in KINDS.values() if kind.recognises(folder, name, architecture))


def trained_pooling(folder: Path) -> Pooling | None:
    """The pooling that a sentence-transformers model says it was trained with."""
    config = read_json(folder / "1_Pooling" / "config.json")
    for pooling, (switch, name) in _POOLING.items():
        if config.get(switch) or config.get("pooling_mode") == name:
            return pooling
    return None
