"""From a folder and its options, whether flags or a graph gave them, to the settings of one model."""

import dataclasses
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, Kind, describes_eagle3
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import (
    TEXT_GRAPH,
    gguf_models,
    hub_cache_entry,
    is_vision_export,
    language_graph,
    stored_ggufs,
)
from ovms_py.repository.config.graph import GRAPH_FILE, Graph, Options, pooling_for_ovms
from ovms_py.repository.paths import locate
from ovms_py.repository.recognition import (
    NotServed,
    recognise,
    refuse_other_kinds,
    refuse_other_pipelines,
    refuse_other_task,
)
from ovms_py.repository.versions import current_version, model_name, owner_of
from ovms_py.settings import NPU_CACHING, DraftSettings, ModelSettings, SchedulerSettings, is_npu

_SCHEDULER_FIELDS = [field.name for field in dataclasses.fields(SchedulerSettings)]
_SAME_NAME = (
    *("enable_tool_guided_generation", "enable_draft_tokens", "enable_device_check"),
    *("max_tokens_limit", "best_of_limit", "text_only", "truncate", "max_allowed_chunks"),
    *("speed_min", "speed_max"),
)
_AT_LEAST_ONE = ("max_num_seqs", "max_num_batched_tokens", "max_tokens_limit", "best_of_limit", "max_allowed_chunks")


def graph_folder(folder: Path, version_policy: object = None) -> Path:
    """Where a model's graph is, or would be. One beside its versions holds for them all."""
    return folder if (folder / GRAPH_FILE).exists() else current_version(folder, version_policy)


def default_graph(folder: Path, kind: Kind | None = None, weights: str | None = None) -> Graph:
    """The graph of a model that has none. It sets only what OVMS would otherwise get wrong."""
    version = folder if weights and weights != "./" else current_version(folder)
    weights = weights or (_find_weights(folder) if version == folder else "./")
    kind = kind or recognise(version, model_name(owner_of(version)).rpartition("/")[2])
    options: dict[str, Any] = {"models_path": weights}
    if kind.writes_text:
        options["enable_prefix_caching"] = True
    elif kind == EMBEDDINGS and (pooling := pooling_for_ovms(locate(weights, version))):
        options["pooling"] = pooling
    return Graph(kind, options)


def model_settings(
    name: str, folder: Path, graph: Graph, cache_dir: Path | None, version_policy: object = None
) -> ModelSettings:
    """`folder` is where the graph's relative paths start."""
    options = graph.options
    path = locate(options["models_path"], folder)
    if not path.exists():
        raise SetupError(f"{path} does not exist. Correct models_path in the graph in {folder}.")
    if (path := current_version(path, version_policy)).is_dir() and not language_graph(path):
        path = locate(_find_weights(path), path)
    refuse_other_task(path, graph.kind)
    pipeline_type = options.get("pipeline_type", "AUTO").replace("VLM", "LM")  # its files say if it takes images
    refuse_other_pipelines(pipeline_type)
    for key, value in options.items():
        if key.removeprefix("draft_") in _AT_LEAST_ONE and value < 1:
            raise SetupError(f"{key} must be at least 1 in the graph in {folder}.")
    if options.get("speed_min", ModelSettings.speed_min) > options.get("speed_max", ModelSettings.speed_max):
        raise SetupError(f"speed_min must not be above speed_max in the graph in {folder}.")
    properties = options.get("plugin_config", {})
    nested = properties.get("DEVICE_PROPERTIES", {})
    if not (isinstance(nested, dict) and all(isinstance(each, dict) for each in nested.values())):
        raise SetupError('DEVICE_PROPERTIES in plugin_config must look like {"GPU": {...}}.')
    # OVMS's default for a graph, though not for its flag, is no prefix caching. For an NPU it reads a property.
    own = ModelSettings(name, path, plugin_config=properties).properties_for("NPU")
    caches = is_npu(options.get("device")) and str(own.get(NPU_CACHING)).upper() in ("TRUE", "YES", "1")
    scheduler = _scheduler(SchedulerSettings(enable_prefix_caching=caches), options)
    return ModelSettings(
        name=name,
        path=path,
        kind=graph.kind,
        device=options.get("device") or None,
        plugin_config=({"CACHE_DIR": cache_dir.as_posix()} if cache_dir else {}) | properties,
        pipeline_type=pipeline_type,
        scheduler=scheduler,
        draft=_draft(folder, options, scheduler),
        tool_parser=options.get("tool_parser") or None,
        reasoning_parser=options.get("reasoning_parser") or None,
        max_context=options.get("max_context") or options.get("max_position_embeddings") or None,
        pooling=options.get("pooling"),
        normalize=options.get("normalize_embeddings", True),
        voices=_voices(folder, options),
        **{key: options[key] for key in _SAME_NAME if key in options},
    )


def _voices(folder: Path, options: Options) -> dict[str, Path]:
    voices = {voice["name"]: locate(voice["path"], folder) for voice in options.get("voices", ())}
    for name, file in voices.items():
        if not file.is_file():
            raise SetupError(f"{file} is missing. Correct the path of the voice {name!r} in the graph in {folder}.")
    return voices


def _scheduler(base: SchedulerSettings, options: Options, prefix: str = "") -> SchedulerSettings:
    given = {name: options[prefix + name] for name in _SCHEDULER_FIELDS if prefix + name in options}
    if "cache_size" in given and not given["cache_size"] % 1:  # the engine takes a whole number only as an int
        given["cache_size"] = int(given["cache_size"])
    return dataclasses.replace(base, **given)


def _draft(folder: Path, options: Options, main: SchedulerSettings) -> DraftSettings | None:
    if not options.get("draft_models_path"):
        return None
    scheduler = _scheduler(main, options, prefix="draft_")
    path = current_version(locate(options["draft_models_path"], folder))
    if not language_graph(path) and stored_ggufs(path):
        path = locate(_find_weights(path), path)
    return DraftSettings(
        path=path,
        device=options.get("draft_device") or None,
        # The engine tells such a draft by its files, whatever the graph says.
        eagle3_mode=options.get("draft_eagle3_mode", False) or describes_eagle3(ModelFolder(path).config),
        scheduler=None if scheduler == main else scheduler,
    )


def _find_weights(folder: Path) -> str:
    """The value of models_path for the weights in a folder."""
    if not folder.is_dir():
        raise SetupError(f"{folder} is not a folder." if folder.exists() else f"{folder} does not exist.")
    names = {entry.name for entry in folder.iterdir()}
    if is_vision_export(folder):
        return "./"
    refuse_other_kinds(folder, names)
    if language_graph(folder):
        return "./"
    ggufs = stored_ggufs(folder) if hub_cache_entry(folder) else gguf_models(names)
    if len(ggufs) == 1:
        return ggufs[0]
    if ggufs:
        raise SetupError(f"{folder} holds several GGUF models. Give the path of one: {', '.join(ggufs)}.")
    if any(name.isdigit() for name in names):
        raise NotServed(f"{folder} holds numbered versions of a classic model")
    if any(name.endswith(".safetensors") for name in names):
        raise SetupError(
            f"{folder} holds PyTorch weights, and no {TEXT_GRAPH}. Convert it with --source_model {folder}."
        )
    raise SetupError(f"{folder} holds no model: it has neither {TEXT_GRAPH} nor a GGUF file.")
