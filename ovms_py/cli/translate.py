"""From flags and the environment to settings."""

import os
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.model_files.text import read_text
from ovms_py.repository.config.config_json import CONFIG_FILE, read_config
from ovms_py.repository.config.graph import Graph, Options, applies
from ovms_py.repository.export.conversion import ExportSettings
from ovms_py.settings import ServerSettings, is_npu

REPOSITORY_VARIABLE = "OVMS_MODEL_REPOSITORY_PATH"
_AUDIO_SIZE_VARIABLE = "OVMS_AUDIO_MAX_FILE_SIZE_BYTES"
FLAGS_REPOSITORY = Path("models")  # OVMS's default. That of the verbs is `user_models()`


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# Each table leads from a flag to the name of its value in ServerSettings, in a graph, or in plugin_config.
_SERVER = _same(
    "allowed_origins allowed_methods allowed_headers allow_credentials metrics_enable metrics_list verbose_response "
    "load_on_demand idle_unload_seconds max_queue_size hang_seconds drain_seconds max_loaded_models "
    "tls_certificate tls_key allowed_media_domains stream_tool_arguments tool_call_retries min_tool_call_probability "
    "thinking_budget_tokens enable_loop_guard chat_template_kwargs warm_prompts enable_model_management"
) | {"rest_port": "port", "rest_bind_address": "addresses", "file_system_poll_wait_seconds": "poll_seconds"}
_GRAPH = _same(
    "tool_parser reasoning_parser enable_tool_guided_generation pipeline_type max_num_seqs max_num_batched_tokens "
    "cache_size enable_prefix_caching dynamic_split_fuse cache_interval_multiplier pooling truncate max_context "
    "text_only enable_draft_tokens enable_device_check max_tokens_limit max_allowed_chunks"
) | {"normalize": "normalize_embeddings", "target_device": "device"}
_PROPERTIES = {
    flag: flag.upper() for flag in ("kv_cache_precision", "max_prompt_len", "model_distribution_policy", "num_streams")
}
MODEL_FLAGS = ("task", "plugin_config", "draft_source_model", *_GRAPH, *_PROPERTIES)
PULL_FLAGS = ("weight_format", "extra_quantization_params", "gguf_filename", "overwrite_models", "vocoder")


def flags_given(given: Namespace, *names: str) -> str:
    """Those of the flags that were given, as a message spells them."""
    flags = ", ".join(f"--{name}" for name in names if getattr(given, name) is not None)
    return flags.replace("weight_format", "weight-format")


def repository(given: Namespace) -> Path:
    return Path(given.model_repository_path or os.environ.get(REPOSITORY_VARIABLE) or FLAGS_REPOSITORY).absolute()


def config_path(given: Namespace) -> Path | None:
    if given.config_path is None:
        named = given.model_repository_path or os.environ.get(REPOSITORY_VARIABLE)
        return repository(given) / CONFIG_FILE if named else None
    path: Path = given.config_path.absolute()
    is_folder = path.is_dir() or not (path.exists() or path.suffix)
    return path / CONFIG_FILE if is_folder else path


def cache_dir(given: Namespace) -> Path | None:
    if given.cache_dir:
        return Path(given.cache_dir).absolute()
    default = Path("C:/Intel/openvino_cache" if os.name == "nt" else "/opt/cache")
    return default if os.access(default, os.W_OK) else None


def export_settings(given: Namespace) -> ExportSettings:
    return ExportSettings(
        weight_format=given.weight_format,
        extra_arguments=given.extra_quantization_params or (),
        for_npu=is_npu(given.target_device),
        trust_remote_code=bool(given.trust_remote_code),
        vocoder=given.vocoder,
        model_type=given.model_type,
    )


def server_settings(given: Namespace, config: Path | None) -> ServerSettings:
    fields = _renamed(given, _SERVER)
    if config:
        metrics = read_config(config).monitoring.metrics
        fields = {"metrics_enable": metrics.enable, "metrics_list": metrics.metrics_list} | fields
    if given.metrics_list and not fields.get("metrics_enable"):
        raise SetupError("--metrics_list needs --metrics_enable.")
    if fields.get("addresses") == ():
        raise SetupError("--rest_bind_address is empty. Give an address, such as 127.0.0.1 or 0.0.0.0.")
    if given.tls_key and not given.tls_certificate:
        raise SetupError("--tls_key needs --tls_certificate.")
    if given.max_loaded_models:
        fields["load_on_demand"] = True
    if folder := given.allowed_local_media_path:
        fields["allowed_local_media_path"] = folder.absolute()
    if size := os.environ.get(_AUDIO_SIZE_VARIABLE, "").strip():
        if not size.isdecimal():
            raise SetupError(f"{_AUDIO_SIZE_VARIABLE} must be a number of bytes, such as 25000000, not {size!r}.")
        fields["max_audio_bytes"] = int(size) or ServerSettings.max_audio_bytes  # as in OVMS, 0 is the default
    return ServerSettings(api_key=_api_key(given.api_key_file), config_path=config, **fields)


def plugin_config(given: Namespace, stored: Options | None = None) -> dict[str, Any]:
    """The properties of a stored graph, with those that the flags set. `--plugin_config {}` drops the stored ones."""
    stored, explicit = stored or {}, given.plugin_config
    flagged = _renamed(given, _PROPERTIES)
    if key := next((key for key in flagged if key in (explicit or {})), None):
        raise SetupError(f"{key} is set by both --{key.lower()} and --plugin_config. Keep one of them.")
    if given.cache_dir:
        flagged["CACHE_DIR"] = given.cache_dir.absolute().as_posix()
    return _merged(_merged({} if explicit == {} else stored.get("plugin_config", {}), flagged), explicit or {})


def graph_options(given: Namespace, graph: Graph, warn: Callable[[str], None]) -> Options:
    """The options of a graph that the flags set."""
    options, kind = {}, graph.kind
    for flag, field in _GRAPH.items():
        if (value := getattr(given, flag)) is None:
            continue
        if applies(field, kind):
            options[field] = value
        else:
            warn(f"--{flag} has no effect on a model for {kind.name}.")
    if (properties := plugin_config(given, graph.options)) != graph.options.get("plugin_config", {}):
        options["plugin_config"] = properties
    if given.draft_source_model and not kind.writes_text:
        raise SetupError(f"--draft_source_model is for text generation, and this model is for {kind.name}.")
    return options


def _merged(properties: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """As a JSON merge patch (RFC 7386): objects are merged key by key, and null removes a key."""
    merged = dict(properties)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = _merged(before if isinstance(before := merged.get(key), dict) else {}, value)
        else:
            merged[key] = value
    return merged


def _renamed(given: Namespace, names: Mapping[str, str]) -> dict[str, Any]:
    return {name: getattr(given, flag) for flag, name in names.items() if getattr(given, flag) is not None}


def _api_key(file: Path | None) -> str | None:
    if file is None:
        return os.environ.get("API_KEY", "").strip() or None
    # Spaces around the key could never match: HTTP strips them from a header.
    if not (key := read_text(file).partition("\n")[0].strip()):
        raise SetupError(f"The first line of {file} is empty. Put the API key there.")
    return key
