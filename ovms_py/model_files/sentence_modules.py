"""What sentence-transformers does to a text before its transformer, and to the hidden states after it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, PositiveInt, TypeAdapter, ValidationError
from tokenizers import normalizers

from io_processing.vocabulary import well_formed
from ovms_py.errors import SetupError
from ovms_py.model_files.text import read_json, read_text

MODULE_LIST = "modules.json"
_PROMPTS = "config_sentence_transformers.json"
_TRANSFORMER_CONFIGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_USUAL_POOLING_FOLDER = "1_Pooling"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_PULL_AGAIN = "Pull the model again with --overwrite_models, or copy that folder from the original model."

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
OVMS_POOLING: Mapping[str, Mode] = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}
# Older releases have a switch for each mode, and concatenate the vectors in this order.
_SWITCHES: Mapping[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
Activation = Literal["Identity", "Tanh", "Sigmoid", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Softplus", "Mish"]

T = TypeVar("T")


@dataclass(frozen=True)
class Pooling:
    modes: Sequence[Mode]
    include_prompt: bool = True


@dataclass(frozen=True)
class Dense:
    weights: Path
    activation: Activation
    bias: bool
    residual: bool


@dataclass(frozen=True)
class LayerNorm:
    weights: Path


@dataclass(frozen=True)
class Normalize:
    pass


Layer = Dense | LayerNorm | Normalize


@dataclass(frozen=True)
class Modules:
    pooling: Pooling | None  # None if the folder has no record of it
    layers: Sequence[Layer] = ()  # after the pooling
    prompt: str = ""
    lowercase: bool = False
    max_seq_length: int | None = None
    truncate_dim: int | None = None

    def prepared(self, text: str) -> str:
        """What the tokenizer gets."""
        text = self.prompt + text
        return normalizers.Lowercase().normalize_str(well_formed(text)) if self.lowercase else text


# These describe the files. A Literal lists all the values that can be computed here.
class _Entry(BaseModel):
    type: str
    path: str = ""

    @property
    def name(self) -> str:
        """Its own classes have moved between releases. Another package's class keeps its whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _TransformerConfig(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None


class _ModelConfig(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _LayerConfig(BaseModel):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None
    activation_function: str = "torch.nn.Tanh"
    bias: bool = True
    use_residual: bool = False


def read_modules(folder: Path, source: str | None = None) -> Modules:
    """Raises SetupError for what cannot be computed. `source` names the model of a pull that is under way."""
    label = source or folder
    if not (entries := _entries(folder)):
        return Modules(read_pooling(folder))
    names = [entry.name for entry in entries]
    for place, entry in enumerate(entries):
        known = (("Transformer",), ("Pooling",), ("Dense", "LayerNorm", "Normalize"))[min(place, 2)]
        if entry.name not in known:
            raise SetupError(
                f"{label} has the module {entry.type}, which cannot be computed {'there' if place else 'here'}. "
                "Served are a Transformer, then a Pooling, and then any Dense, LayerNorm and Normalize."
            )
    if "Pooling" not in names:
        raise SetupError(f"{label} has no Pooling in its {MODULE_LIST}, so it gives no vector for a whole text.")

    def required(entry: _Entry, *choices: str) -> Path:
        if found := [path for name in choices if (path := folder / entry.path / name).is_file()]:
            return found[0]
        raise SetupError(
            f"{label} lacks {PurePosixPath(entry.path, choices[0])}, which the {entry.name} in its {MODULE_LIST} needs."
            + ("" if source else f" {_PULL_AGAIN}")
        )

    # Published exports leave the usual folder out, so pulling again would not bring it.
    if entries[1].path != _USUAL_POOLING_FOLDER:
        required(entries[1], "config.json")
    layers: list[Layer] = []
    for entry in entries[2:]:
        path = required(entry, "config.json") if entry.name == "Dense" else folder / entry.path / "config.json"
        config = _valid(_LayerConfig, read_json(path), path)
        if entry.name == "Dense":
            activation = _activation(config.activation_function, path)
            layers.append(Dense(required(entry, *_WEIGHTS), activation, config.bias, config.use_residual))
        else:
            layers.append(LayerNorm(required(entry, *_WEIGHTS)) if entry.name == "LayerNorm" else Normalize())
    transformer, model = _transformer_config(folder, label), _model_config(folder / _PROMPTS)
    prompt = model.prompts.get(model.default_prompt_name or "") or ""
    return Modules(
        read_pooling(folder), layers, prompt, transformer.do_lower_case, transformer.max_seq_length, model.truncate_dim
    )


def read_pooling(folder: Path) -> Pooling | None:
    place = next((entry.path for entry in _entries(folder) if entry.name == "Pooling"), _USUAL_POOLING_FOLDER)
    if not (config := read_json(path := folder / place / "config.json")):
        return None
    named = config.get("pooling_mode") or [mode for switch, mode in _SWITCHES.items() if config.get(switch)] or "mean"
    modes = named if isinstance(named, list) else [named]
    return _valid(Pooling, {"modes": modes, "include_prompt": config.get("include_prompt", True)}, path)


def module_folders(folder: Path) -> list[str]:
    return [entry.path for entry in _entries(folder) if entry.path] or [_USUAL_POOLING_FOLDER]


def module_files(folder: Path, available: Collection[str]) -> list[str]:
    """Those of a source's files that `read_modules` reads. `folder` holds the source's list of modules."""
    names = [MODULE_LIST, _PROMPTS, *_TRANSFORMER_CONFIGS]
    for place in module_folders(folder):
        names += [f"{place}/config.json", *[name for file in _WEIGHTS if (name := f"{place}/{file}") in available][:1]]
    return [name for name in dict.fromkeys(names) if name in available]


def _entries(folder: Path) -> list[_Entry]:
    if not (path := folder / MODULE_LIST).exists():
        return []
    try:
        entries = TypeAdapter(list[_Entry]).validate_json(read_text(path))
    except ValidationError as error:
        raise _refusal(error, path) from None
    for entry in entries:
        entry.path = entry.path.removeprefix("./").rstrip("/")
        if entry.path.startswith(".") or set(entry.path) & set("/\\:\0"):
            raise SetupError(f"{path}: {entry.path!r} is not the name of a folder beside it.")
    return [entry for entry in entries if entry.name != "Dropout"]  # which acts only in training


def _transformer_config(folder: Path, label: object) -> _TransformerConfig:
    path = folder / next((name for name in _TRANSFORMER_CONFIGS if (folder / name).exists()), _TRANSFORMER_CONFIGS[0])
    config = _valid(_TransformerConfig, read_json(path), path)
    if "message" in config.modality_config or config.processing_kwargs:
        how = "processing_kwargs" if config.processing_kwargs else "a chat template"
        raise SetupError(f"{label} has a Transformer that prepares each text with {how}, which cannot be done here.")
    return config


def _model_config(path: Path) -> _ModelConfig:
    config = _valid(_ModelConfig, read_json(path), path)
    if config.default_prompt_name not in (None, "query", "document", *config.prompts):  # those two are empty if unset
        raise SetupError(f"{path}: default_prompt_name is {config.default_prompt_name!r}, which is not in prompts.")
    return config


def _activation(name: str, path: Path) -> Activation:
    short = name.rpartition(".")[2] if name.startswith("torch.nn.") else name
    try:
        return TypeAdapter[Activation](Activation).validate_python(short)
    except ValidationError:
        raise SetupError(f"{path}: the activation function {name} cannot be computed here.") from None


def _valid(shape: type[T], content: Mapping[str, Any], path: Path) -> T:
    try:
        return TypeAdapter(shape).validate_python(content)
    except ValidationError as error:
        raise _refusal(error, path) from None


def _refusal(error: ValidationError, path: Path) -> SetupError:
    first = error.errors()[0]
    found = f"{'.'.join(map(str, first['loc']))} is {first['input']!r:.80}. " if first["loc"] else ""
    return SetupError(f"{path} cannot be used: {found}{first['msg']}.")
