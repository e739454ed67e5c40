"""Reading a LoRA adapter's adapter_config.json, as PEFT saves it. This needs no PyTorch."""

from dataclasses import dataclass
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT, Kind
from ovms_py.model_files.text import read_json
from ovms_py.repository.export.architectures import fp8
from ovms_py.repository.export.architectures.adapter import Config

CONFIG = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_KINDS = {"CAUSAL_LM": TEXT, "FEATURE_EXTRACTION": EMBEDDINGS, "SEQ_CLS": RERANK}
_UNMERGEABLE = {
    "alora_invocation_tokens": "it acts only after certain tokens",
    "layer_replication": "it repeats layers of its base",
}


@dataclass(frozen=True)
class Lora:
    base: str  # a hub name or a path
    revision: str | None
    kind: Kind | None  # None if the adapter does not say


def read_lora(folder: Path) -> Lora:
    config = read_json(folder / CONFIG)
    method, task, base = (config.get(key) for key in ("peft_type", "task_type", "base_model_name_or_path"))
    if method != "LORA":
        raise SetupError(f"The peft_type in {folder / CONFIG} is {method}. Only LORA adapters are merged.")
    for key, reason in _UNMERGEABLE.items():
        if config.get(key):
            raise SetupError(f"The adapter in {folder} cannot be merged, because {reason} ({key}).")
    if task and str(task) not in _KINDS:
        raise SetupError(f"The task_type in {folder / CONFIG} is {task}. Only {', '.join(_KINDS)} are served.")
    if not (isinstance(base, str) and base.strip()):
        raise SetupError(f"{folder / CONFIG} names no base model. Set base_model_name_or_path to a hub name or folder.")
    return Lora(base.strip(), config.get("revision") or None, _KINDS.get(str(task)))


def refuse_quantised_base(name: str, config: Config) -> None:
    """QLoRA's adapters often name the 4-bit copy that they were trained on."""
    if config.get("quantization_config") and not fp8.applies(config):
        raise SetupError(
            f"The adapter's base model, {name}, is quantised, so nothing can be merged into it. "
            f"In {CONFIG}, set base_model_name_or_path to the 16-bit model that it was made from."
        )
