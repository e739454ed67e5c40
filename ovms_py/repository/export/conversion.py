"""What the flags ask of a conversion, and the description of it that the pull hands to each stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import pairwise
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.kinds import TEXT_TO_SPEECH, Kind, describes_kokoro, describes_vision
from ovms_py.model_files.folder import ModelFolder

WEIGHT_FORMATS = ("int8", "int4", "nf4", "mxfp4", "cb4", "fp16", "fp32")
NPU_FORMATS = ("int4", "nf4")
CALIBRATION = "calibration"  # the name of its check in provenance.json
ONNX_GRAPH = "onnx/model.onnx"  # only Kokoro's is converted
_NARROW = 1024  # a hidden size


class Stage(StrEnum):
    """In the order in which they run."""

    LIST_EXPORTERS = auto()
    MERGE = auto()
    CONVERT = auto()
    CALIBRATE = auto()
    REFERENCE = auto()
    COMPARE = auto()


@dataclass(frozen=True)
class Bounds:
    """A range of releases of transformers. Both ends are included."""

    oldest: str | None = None
    newest: str | None = None


Exporters = Mapping[str, Mapping[str, Bounds]]  # what optimum-intel can export, by model type and then by task


@dataclass(frozen=True)
class ExportSettings:
    weight_format: str | None = None
    extra_arguments: Sequence[str] = ()
    for_npu: bool = False
    trust_remote_code: bool = False
    vocoder: str | None = None  # SpeechT5's: a hub name or a folder
    model_type: str | None = None  # OVMS must be told that of a text-to-speech model. Here it is only checked

    def format_for(self, kind: Kind) -> str:
        if kind == TEXT_TO_SPEECH:  # these are small, and 8-bit weights do not speed up their convolutions
            return self.weight_format or "fp16"
        return self.weight_format or ("int4" if self.for_npu and kind.writes_text else "int8")

    def calibrates(self, kind: Kind, config: Mapping[str, Any]) -> bool:
        """Whether GPTQ follows. Not after the user's own recipe, nor for a vision model: it is calibrated on text."""
        reads_only_text = kind.writes_text and not describes_vision(config)
        return reads_only_text and self.format_for(kind) == "int4" and not self.extra_arguments


def optimum_arguments(kind: Kind, settings: ExportSettings, config: Mapping[str, Any] | None = None) -> list[str]:
    """`config` is the one that optimum gets, after any architecture's adapter has changed it."""
    extra = list(settings.extra_arguments)
    for_npu = settings.for_npu and kind.writes_text
    weight_format = settings.format_for(kind)
    if for_npu and weight_format not in NPU_FORMATS:
        raise SetupError(f"An NPU takes int4 or nf4 weights, not {weight_format}. Leave out --weight-format.")
    if for_npu and (family := _unfit_for_npu(config or {})):
        raise SetupError(f"An NPU cannot run {family}. Leave out --target_device, or choose another model.")
    if for_npu and not (settings.weight_format or extra) and _is_narrow_vision_model(config or {}):
        weight_format = "int8"
    arguments = ["--task", kind.task_for(config or {}), "--library", "transformers"]
    if describes_kokoro(config or {}):
        arguments = ["--task", "text-to-audio", "--library", "kokoro"]
    if settings.weight_format or not any(argument.startswith("--quant-mode") for argument in extra):
        arguments += ["--weight-format", weight_format]
    if for_npu:
        arguments += ["--sym"] if weight_format == "int8" else ["--sym", "--ratio", "1.0", "--group-size", "-1"]
    elif weight_format == "int8" and not extra:
        arguments.append("--sym")  # faster than the asymmetric default
    elif weight_format == "int4" and not extra and (kind.writes_text or kind.is_speech):
        arguments += ["--group-size", "64", "--group-size-fallback", "adjust"]  # 128 loses more, and is little faster
    if settings.trust_remote_code:
        arguments.append("--trust-remote-code")
    return arguments + extra


def _is_narrow_vision_model(config: Mapping[str, Any]) -> bool:
    """It is not calibrated, and at 4 bits SmolVLM-256M fails the check on images, even in groups of 64."""
    width: int = (config.get("text_config") or config).get("hidden_size", _NARROW)
    return describes_vision(config) and width < _NARROW


def _unfit_for_npu(config: Mapping[str, Any]) -> str | None:
    """The family's name, if its miniature fails on the NPU's pipeline."""
    if config.get("model_type") == "granitemoehybrid" and config.get("position_embedding_type") != "rope":
        return "Granite 4 H"  # the pipeline raises on the first token
    if config.get("model_type") in ("gemma3", "gemma3_text"):
        return "Gemma 3"  # a reply is wrong from its second token on
    return None


@dataclass(frozen=True)
class Conversion:
    kind: Kind
    source: Path
    output: Path
    arguments: Sequence[str]  # for optimum-cli
    calibrates: bool = field(default=False, kw_only=True)
    adapter: Path | None = None  # a LoRA adapter, to be merged into the source
    base: Path | None = None  # once it is merged: the source as it was
    libraries: Mapping[Stage, Path] = field(default_factory=dict)  # for each stage that needs other packages
    vocoder: Path | None = None

    @property
    def source_config(self) -> dict[str, Any]:
        return ModelFolder(self.source).config

    @property
    def is_from_onnx(self) -> bool:
        return (self.source / ONNX_GRAPH).exists()

    @property
    def trusts_code(self) -> bool:
        return "--trust-remote-code" in self.arguments

    @property
    def weight_format(self) -> str | None:
        formats = [value for flag, value in pairwise(self.arguments) if flag == "--weight-format"]
        return formats[-1] if formats else None

    @property
    def is_lossy(self) -> bool:
        """Whether it keeps fewer than 8 bits of a weight, or quantises more than the weights."""
        return self.weight_format not in ("fp32", "fp16", "int8")

    @property
    def scratch(self) -> Path:
        """Beside the output: scratch files are as large as the model, and a system's /tmp is often small."""
        return self.output.with_name("scratch")

    @property
    def merged(self) -> Path:
        """Where the source goes once its adapter is merged into it."""
        return self.scratch / "merged"

    @property
    def calibrated(self) -> Path:
        """Where the graph goes that is to replace the output's."""
        return self.scratch / "calibrated"
