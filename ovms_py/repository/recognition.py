"""What kind of model a folder holds, and the refusal of the kinds that are not served."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.kinds import KINDS, Kind, architecture_in
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import ENCODER_GRAPH, is_vision_export
from ovms_py.model_files.text import read_json


class NotServed(SetupError):
    """OVMS serves this, and ovms-py does not."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}. Only text generation, embeddings, rerank, Whisper, Kokoro and SpeechT5 are served here; "
            "keep OVMS for it."
        )


def refuse_other_kinds(label: object, file_names: Collection[str]) -> None:
    if "model_index.json" in file_names:
        raise NotServed(f"{label} is an image generation model")


def refuse_other_pipelines(pipeline_type: str | None) -> None:
    if pipeline_type == "OMNI":
        raise NotServed("Pipeline type OMNI is for models that speak")


def recognise(folder: Path, name: str) -> Kind:
    return _kind_of(folder, name, ModelFolder(folder).config)


def _kind_of(folder: Path, name: str, config: Mapping[str, Any]) -> Kind:
    return next(kind for kind in KINDS.values() if kind.recognises(folder, name, config))


def refuse_other_task(folder: Path, task: Kind) -> None:
    """A language model may have been tuned to embed or to rerank, so the user chooses among those. Speech is fixed."""
    found = task
    with suppress(SetupError):  # the load names a config.json that it cannot read
        found = _kind_of(folder, "", read_json(folder / "config.json") if folder.is_dir() else {})
    if not found.is_speech and (folder / ENCODER_GRAPH).exists() and not is_vision_export(folder):
        raise NotServed(f"{folder} is an encoder-decoder model whose config.json is neither Whisper's nor SpeechT5's")
    if found != task and found.is_speech:
        raise SetupError(f"{folder} is a model for {found.purpose}, not {task.purpose}. Give it --task {found.name}.")
    if found != task and task.is_speech:
        raise SetupError(
            f"{folder} is no model for {task.purpose}: speech2text takes Whisper, and text2speech Kokoro or SpeechT5. "
            f"Give it another --task, such as {found.name}."
        )


def architecture_of(folder: Path) -> str:
    return architecture_in(ModelFolder(folder).config)
