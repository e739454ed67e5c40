"""What kind of model a folder holds."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.kinds import KINDS, Kind, describes_vision
from ovms_py.model_files.gguf import parse_header, refuse_misread
from ovms_py.model_files.sentence_modules import OVMS_POOLING, Mode, read_pooling
from ovms_py.model_files.text import read_json
from ovms_py.processor.from_gguf import refuse_unknown_tokenizer

_OTHER_KINDS = {
    "model_index.json": "an image generation model",
    "openvino_encoder_model.xml": "a speech or other encoder-decoder model",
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


def refuse_unreadable_gguf(label: object, parts: Sequence[str], start_of: Callable[[str, int], bytes]) -> None:
    """Reads only the headers. `start_of` gives the first bytes of a part."""
    try:
        headers = [parse_header(partial(start_of, part)) for part in parts]
    except ValueError:  # a damaged file is named when it is loaded
        return
    refuse_misread(label, headers)
    refuse_unknown_tokenizer(label, headers[0].metadata)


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


def pooling_for_ovms(folder: Path) -> str | None:
    """The pooling that a model was trained with, if a graph can name it."""
    return next((name for name, mode in OVMS_POOLING.items() if _modes(folder) == [mode]), None)


def is_chosen_pooling(options: Mapping[str, Any], folder: Path) -> bool:
    """Whether a person chose a graph's pooling. Two tools write one unasked, which can be wrong for the model."""
    if len(modes := _modes(folder)) > 1:  # pulls by release 0.1 wrote the first of them that a graph can name
        return bool(options["pooling"] != next((name for name, mode in OVMS_POOLING.items() if mode in modes), None))
    # OVMS's export script always writes these too, with CLS as its default, and leaves the model's record behind.
    is_from_script = {"normalize_embeddings", "device", "NUM_STREAMS"} <= {*options, *options.get("plugin_config", ())}
    return not (is_from_script and options["pooling"] == "CLS" and not modes)


def _modes(folder: Path) -> list[Mode]:
    try:
        pooling = read_pooling(folder)
    except SetupError:  # the load says why
        return []
    return list(pooling.modes) if pooling else []
