"""A model's tokenizer, templates and defaults, from a folder as optimum-intel lays it out."""

from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import tokenizer_graph
from ovms_py.model_files.preprocessing.tokenizer_json import has_tokenizer_json, load_tokenizer_json, named_tokens
from ovms_py.model_files.text import read_json, read_text
from ovms_py.processor import damage, openvino_tokenizer
from ovms_py.processor.description import Description, TemplateText
from ovms_py.processor.tokenizer import from_library

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "seq_len", "seq_length", "n_ctx", "sliding_window")
_SAMPLING_RANGES = {
    "temperature": (0, float("inf")),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "repetition_penalty": (0, float("inf")),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}


def read_folder(model: ModelFolder, *, generates: bool) -> Description:
    folder, config, settings = model.path, model.text_config | model.config, model.tokenizer_config
    rt_info = _rt_info(folder)

    special_tokens = dict(named_tokens(settings))
    if has_tokenizer_json(folder):
        loaded = load_tokenizer_json(folder, settings)
        repair = damage.repair(model, loaded, generates=generates)
        tokenizer = from_library(loaded)
    else:
        tokenizer, repair = openvino_tokenizer.load(folder, decodes=generates), None
    for name in ("bos_token", "eos_token", "pad_token"):
        if (token := rt_info.get(f"{name}_id", "")).isdecimal():
            special_tokens.setdefault(name, tokenizer.vocabulary.text(int(token)))

    context_length = next((config[key] for key in _CONTEXT_KEYS if _is_count(config.get(key))), None)
    if not generates:
        # RoBERTa's table of positions has two more rows than a text may have tokens.
        if context_length and _is_count(settings.get("model_max_length")):
            context_length = min(context_length, settings["model_max_length"])
        return Description(tokenizer, special_tokens, [], context_length, {}, {})

    end_tokens = _end_tokens(model.generation_config, folder / "generation_config.json")
    end_tokens = end_tokens or _end_tokens(config, folder / "config.json")
    templates = _embedded_templates(folder, settings, rt_info) | template_files(folder)
    return Description(
        tokenizer, special_tokens, end_tokens, context_length, sampling_defaults(model), templates, repair
    )


def template_files(folder: Path) -> dict[str, TemplateText]:
    paths = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    return {name: TemplateText(read_text(path), str(path)) for name, path in paths.items() if path.exists()}


def sampling_defaults(model: ModelFolder) -> dict[str, float]:
    path, given = model.home / "generation_config.json", model.generation_config
    defaults = {key: value for key, value in given.items() if key in _SAMPLING_RANGES and value is not None}
    for key, value in defaults.items():
        low, high = _SAMPLING_RANGES[key]
        if type(value) not in (int, float) or not low <= value <= high:
            raise SetupError(f"{path}: {key} must be a number from {low} to {high}, not {value!r}")
    if "top_k" in defaults:
        defaults["top_k"] = int(defaults["top_k"]) or -1  # transformers writes 0 for "all"
    return defaults


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _rt_info(folder: Path) -> dict[str, str]:
    """What the export recorded in the tokenizer's XML."""
    if not (path := tokenizer_graph(folder)).exists():
        return {}
    graph = openvino_tokenizer.TokenizerXml(path)
    names = ("chat_template", "bos_token_id", "eos_token_id", "pad_token_id")
    return {name: note for name in names if (note := graph.note(name))}


def _end_tokens(config: dict[str, Any], path: Path) -> list[int]:
    value = config.get("eos_token_id")
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise SetupError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}")
    return [token for token in tokens if token >= 0]


def _embedded_templates(folder: Path, settings: dict[str, Any], rt_info: dict[str, str]) -> dict[str, TemplateText]:
    holders = {
        "tokenizer_config.json": settings,
        "chat_template.json": read_json(folder / "chat_template.json"),
        "openvino_tokenizer.xml": rt_info,
    }
    for name, holder in holders.items():
        origin = str(folder / name)
        match holder.get("chat_template") or None:
            case None:
                continue
            case str(text):
                return {"default": TemplateText(text, origin)}
            case list(entries) if all(isinstance(e, dict) and isinstance(e.get("template"), str) for e in entries):
                return {e.get("name"): TemplateText(e["template"], f"{origin} ({e.get('name')})") for e in entries}
        raise SetupError(f"{origin}: chat_template must be a string, or a list of objects with name and template")
    return {}
