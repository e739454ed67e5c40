"""Settings that the engine gives wrong replies with, changed to the nearest that it gets right."""

import logging
from dataclasses import replace

from ovms_py.engine.genai import cache, configs, tuning, vision
from ovms_py.engine.genai.cache_layout import CPU_BLOCK
from ovms_py.engine.genai.model_files import check_model_files
from ovms_py.engine.token_text import LONGEST
from ovms_py.settings import ModelSettings, SchedulerSettings
from ovms_py.text_files import read_json

logger = logging.getLogger(__name__)

_UNBOUNDED = 2**20  # tokens


def speculates(model: ModelSettings, device: str) -> bool:
    return model.draft is not None or configs.wants_lookup(tuning.properties(model, device))


def may_guess(model: ModelSettings, device: str, *, is_hybrid: bool) -> bool:
    """Guessing needs a cache of tokens that can go back. Naming prompt lookup, on or off, overrides it."""
    scheduler = model.scheduler
    is_overridden = model.draft or "prompt_lookup" in tuning.properties(model, device)
    has_cache = scheduler.enable_prefix_caching and not is_hybrid and not vision.sees(model)
    fits_a_step = scheduler.max_num_batched_tokens > CPU_BLOCK + LONGEST
    # Sparse attention would take a guess for part of a prompt, and read it less closely than a reply.
    return (
        device == "CPU"
        and has_cache
        and fits_a_step
        and not is_overridden
        and scheduler.sparse_attention_config is None
    )


def without_speculation(model: ModelSettings, device: str, reason: str) -> ModelSettings:
    if not speculates(model, device):
        return model
    logger.warning("%s runs without %s: %s.", model.name, "its draft model" if model.draft else "prompt lookup", reason)
    return replace(model, draft=None, plugin_config=tuning.properties(model, device) | {"prompt_lookup": False})


def for_images(model: ModelSettings, device: str) -> ModelSettings:
    return without_speculation(model, device, "it needs --text_only") if vision.sees(model) else model


def for_batching(model: ModelSettings, device: str) -> ModelSettings:
    """Says in the log what it takes away."""
    if model.draft:
        check_model_files(model.draft.path, needs_detokenizer=False)
    is_hybrid = cache.is_hybrid(model.path)
    if is_hybrid or (model.draft and cache.is_hybrid(model.draft.path)):
        model = without_speculation(model, device, "a recurrent state cannot take back a rejected token")
    scheduler = model.scheduler
    evicts = scheduler.cache_eviction_config is not None
    if is_hybrid:
        if evicts:
            logger.warning("%s runs without cache eviction, which a model with recurrent layers lacks.", model.name)
        # With its prefix cache off, the engine loses the state between two steps.
        scheduler = replace(scheduler, enable_prefix_caching=True, cache_eviction_config=None)
    elif scheduler.enable_prefix_caching and (evicts or (model.draft and model.draft.eagle3_mode)):
        culprit = "cache eviction" if evicts else "an EAGLE3 draft"
        logger.warning("%s runs without prefix caching, which is not safe with %s.", model.name, culprit)
        scheduler = replace(scheduler, enable_prefix_caching=False)
    if scheduler.enable_prefix_caching and _has_default_penalty(model):
        reason = "its generation_config.json sets a repetition penalty, which needs --enable_prefix_caching false"
        model = without_speculation(model, device, reason)
    if model.draft and not scheduler.enable_prefix_caching and scheduler.max_num_seqs > 1:
        logger.warning("%s takes one request at a time: a draft model needs prefix caching for more.", model.name)
        scheduler = replace(scheduler, max_num_seqs=1)
    return replace(model, scheduler=scheduler)


def _has_default_penalty(model: ModelSettings) -> bool:
    """Nearly every reply would then be written one token at a time, which is slower than without speculation."""
    folder = model.path if model.path.is_dir() else model.path.parent
    return read_json(folder / "generation_config.json").get("repetition_penalty") not in (None, 1)


def under_intake(model: ModelSettings, *, is_hybrid: bool) -> ModelSettings:
    """What the engine itself is told, given that an Intake sizes its steps."""
    scheduler, draft = model.scheduler, model.draft
    if is_hybrid:
        # One state for each sequence and whole prompts: the engine mixes up its checkpoints, and misnames split ones.
        whole = replace(_unbounded(scheduler), dynamic_split_fuse=False, cache_interval_multiplier=_UNBOUNDED)
        return replace(model, scheduler=replace(whole, cache_size=0))
    if vision.sees(model):  # Gemma attends both ways within an image, so the engine must not split one
        return replace(model, scheduler=_unbounded(scheduler))
    if not scheduler.enable_prefix_caching:
        return model
    if not draft:
        # Its other mode forgets to copy a shared block before writing to it.
        return replace(model, scheduler=replace(scheduler, dynamic_split_fuse=True))
    # The two models lose step with each other if the engine splits a prompt.
    own = draft.scheduler and replace(_unbounded(draft.scheduler), enable_prefix_caching=True)
    return replace(model, scheduler=_unbounded(scheduler), draft=replace(draft, scheduler=own))


def _unbounded(scheduler: SchedulerSettings) -> SchedulerSettings:
    return replace(scheduler, max_num_batched_tokens=_UNBOUNDED, dynamic_split_fuse=True)
