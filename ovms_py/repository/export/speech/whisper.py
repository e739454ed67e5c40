"""The settings that the engine reads beside a Whisper's graphs. Fine-tunes and distilled models often lack some."""

import json
from pathlib import Path
from typing import Any

from ovms_py.model_files.text import read_json

_MULTILINGUAL_TOKENS = 51_865  # English-only models have one fewer
_SPECIAL_TOKENS = {
    "decoder_start_token_id": "<|startoftranscript|>",
    "eos_token_id": "<|endoftext|>",
    "pad_token_id": "<|endoftext|>",
    "no_timestamps_token_id": "<|notimestamps|>",
    "prev_sot_token_id": "<|startofprev|>",
}


def complete_settings(model: Path) -> None:
    """Adds what config.json and the tokenizer imply. A file that lacks nothing stays as it is."""
    config, generation = read_json(model / "config.json"), read_json(model / "generation_config.json")
    given = {key: value for key, value in generation.items() if value is not None}
    _update(model / "generation_config.json", generation | _implied(model, config) | given)
    # transformers 5 nests these in another file, and a trainer's checkpoint has neither.
    features = read_json(model / "processor_config.json").get("feature_extractor", {})
    features = read_json(model / "preprocessor_config.json") or features
    _update(model / "preprocessor_config.json", {"feature_size": config.get("num_mel_bins", 80)} | features)


def _implied(model: Path, config: dict[str, Any]) -> dict[str, Any]:
    ids = {token["content"]: token["id"] for token in read_json(model / "tokenizer.json").get("added_tokens", ())}
    implied = {key: config[key] for key in ("suppress_tokens", "begin_suppress_tokens") if config.get(key)}
    implied |= {key: ids[token] for key, token in _SPECIAL_TOKENS.items() if token in ids}
    implied["max_length"] = config.get("max_target_positions", 448)
    implied["is_multilingual"] = config.get("vocab_size", _MULTILINGUAL_TOKENS) >= _MULTILINGUAL_TOKENS
    if implied["is_multilingual"] and {"<|en|>", "<|translate|>", "<|transcribe|>"} <= ids.keys():
        implied["lang_to_id"] = {token: id for token, id in ids.items() if ids["<|en|>"] <= id < ids["<|translate|>"]}
        implied["task_to_id"] = {task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")}
    return implied


def _update(path: Path, settings: dict[str, Any]) -> None:
    if settings != read_json(path):
        path.unlink(missing_ok=True)  # it may be a link to the download
        path.write_text(json.dumps(settings, indent=2), encoding="utf-8")
