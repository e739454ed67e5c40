"""What kind of model a folder holds, and the refusal of the kinds that are not served."""

from collections.abc import Collection
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.kinds import KINDS, Kind
from ovms_py.model_files.folder import ModelFolder

# By the file that gives each away.
_OTHER_KINDS = {
    "model_index.json": "an image generation model",
    "openvino_encoder_model.xml": "a speech or other encoder-decoder model",
}


class NotServed(SetupError):
    """OVMS serves this, and ovms-py does not."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}. Only text generation, embeddings and rerank are served here; keep OVMS for it.")


def refuse_other_kinds(label: object, file_names: Collection[str]) -> None:
    for marker, kind in _OTHER_KINDS.items():
        if marker in file_names:
            raise NotServed(f"{label} is {kind}")


def refuse_other_pipelines(pipeline_type: str | None) -> None:
    if pipeline_type == "OMNI":
        raise NotServed("Pipeline type OMNI is for models that speak")


def recognise(folder: Path, name: str) -> Kind:
    architecture = architecture_of(folder)
    return next(kind for kind in KINDS.values() if kind.recognises(folder, name, architecture))


def architecture_of(folder: Path) -> str:
    """The name of its class in transformers, such as LlamaForCausalLM. Empty if config.json has none."""
    architectures = ModelFolder(folder).config.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""
