"""Our settings and tasks as openvino-genai's objects."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import openvino
import openvino_genai as genai

from ovms_py.engine.genai.kv_cache import KvCache
from ovms_py.engine.protocol import Generate, Sampling, Speculation
from ovms_py.model_files.code_page import path_for_genai
from ovms_py.settings import SchedulerSettings

WARMUP = Generate(prompt=[0], max_tokens=1, seed=0, sampling=Sampling())
ASSISTANT_TOKENS, _NGRAM_SIZE = 5, 3  # OVMS's defaults
_PIPELINE_PROPERTIES = {"ATTENTION_BACKEND", "MAX_PROMPT_LEN", "MIN_RESPONSE_LEN", "MODEL_PROPERTIES"}
_CORE_PROPERTIES = {"CACHE_DIR", "ENABLE_MMAP", "DEVICE_PROPERTIES"}


def generation_config(task: Generate, speculation: Speculation) -> genai.GenerationConfig:
    sampling = task.sampling
    values: dict[str, Any] = {
        "max_new_tokens": task.max_tokens,
        "min_new_tokens": min(sampling.min_tokens, task.max_tokens),
        "rng_seed": task.seed % 2**32,
        "logprobs": int(sampling.logprobs),
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty if sampling.best_of == 1 else None,
        "apply_chat_template": False,
    }
    if sampling.stop_token_ids:
        # Left unset, the model's own end token would join them.
        values |= {"stop_token_ids": set(sampling.stop_token_ids), "eos_token_id": sampling.stop_token_ids[0]}
    else:
        values["ignore_eos"] = True
    if sampling.best_of > 1:
        values |= {"num_beams": sampling.best_of, "length_penalty": sampling.length_penalty}
        values["num_return_sequences"] = task.choices
    elif sampling.temperature:
        values |= {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p}
        values |= {"min_p": sampling.min_p, "top_k": sampling.top_k if (sampling.top_k or 0) > 0 else None}
    if speculation == "draft" and sampling.assistant_confidence_threshold:
        values["assistant_confidence_threshold"] = sampling.assistant_confidence_threshold
    elif speculation:
        values["num_assistant_tokens"] = sampling.num_assistant_tokens or ASSISTANT_TOKENS
    if speculation == "lookup":
        values["max_ngram_size"] = sampling.max_ngram_size or _NGRAM_SIZE
    if task.grammar:
        values["structured_output_config"] = genai.StructuredOutputConfig(structural_tags_config=task.grammar)
    return genai.GenerationConfig(**{name: value for name, value in values.items() if value is not None})


def reserving_config(blocks: int) -> genai.GenerationConfig:
    """For a prompt of one token. A cache without a size grows by a block for each choice, and none is written."""
    return genai.GenerationConfig(max_new_tokens=0, echo=True, do_sample=True, num_return_sequences=blocks)


def step_width(task: Generate, speculation: Speculation) -> int:
    """The most tokens that `task` adds to a step once it writes."""
    speculated = (task.sampling.num_assistant_tokens or ASSISTANT_TOKENS) if speculation else 0
    return task.sampling.best_of + speculated


def finish_reason(task: Generate, reply: Sequence[int]) -> Literal["stop", "length"]:
    """Worked out, because the pipelines differ on an end token that is also the last one allowed."""
    has_end_token = bool(reply) and reply[-1] in task.sampling.stop_token_ids
    return "length" if len(reply) >= task.max_tokens and not has_end_token else "stop"


def scheduler_config(settings: SchedulerSettings, cache: KvCache | None) -> genai.SchedulerConfig:
    config = genai.SchedulerConfig()
    config.max_num_seqs = settings.max_num_seqs
    config.max_num_batched_tokens = settings.max_num_batched_tokens
    # The engine knows its own layout best, but takes only whole gigabytes, and does not budget for recurrent states.
    if cache and not cache.grows and (cache.states or not settings.cache_size or settings.cache_size % 1):
        config.num_kv_blocks, config.num_linear_attention_blocks = cache.blocks, cache.states or 0
    else:
        config.cache_size = int(settings.cache_size)
    config.enable_prefix_caching = settings.enable_prefix_caching
    config.dynamic_split_fuse = settings.dynamic_split_fuse
    if settings.cache_interval_multiplier:
        config.cache_interval_multiplier = settings.cache_interval_multiplier
    if settings.cache_eviction_config is not None:
        config.use_cache_eviction = True
        config.cache_eviction_config = _cache_eviction(dict(settings.cache_eviction_config))
    if settings.sparse_attention_config is not None:
        fields = dict(settings.sparse_attention_config)
        mode = getattr(genai.SparseAttentionMode, fields.pop("mode", "TRISHAPE"))
        config.use_sparse_attention = True
        config.sparse_attention_config = genai.SparseAttentionConfig(mode, **fields)
    return config


def _cache_eviction(fields: dict[str, Any]) -> genai.CacheEvictionConfig:
    fields["aggregation_mode"] = getattr(genai.AggregationMode, fields.get("aggregation_mode", "NORM_SUM"))
    if crush := fields.pop("kv_crush_config", None):
        anchor = getattr(genai.KVCrushAnchorPointMode, crush.get("anchor_point_mode", "RANDOM"))
        fields["kvcrush_config"] = genai.KVCrushConfig(crush.get("budget", 0), anchor, crush.get("rng_seed", 0))
    return genai.CacheEvictionConfig(**fields)


def draft_model(
    path: Path, device: str, scheduler: SchedulerSettings | None, cache: KvCache | None, eagle3: bool
) -> Any:
    options: dict[str, Any] = {"eagle3_mode": True} if eagle3 else {}
    if scheduler:
        options["scheduler_config"] = scheduler_config(scheduler, cache)
    return genai.draft_model(path_for_genai(path), device, **options)


def plugin_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    """For a graph that is compiled outside a pipeline."""
    return {name: value for name, value in properties.items() if name not in _PIPELINE_PROPERTIES}


def known_to_cpu(properties: Mapping[str, Any]) -> dict[str, Any]:
    """For properties that were meant for a GPU: a plugin refuses those of another."""
    own = openvino.Core().get_property("CPU", "SUPPORTED_PROPERTIES").keys() - {"DEVICE_ID"}
    known = {*own, *_CORE_PROPERTIES, *_PIPELINE_PROPERTIES, "prompt_lookup", "logits_hook"}
    return {name: value for name, value in properties.items() if name in known}
