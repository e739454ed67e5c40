"""What genai's pipelines cannot do for a request, stated in their Limits."""

from dataclasses import replace

from ovms_py.engine.protocol import Limits
from ovms_py.settings import DraftSettings, is_npu

_UNGUIDABLE = "cannot be used with guided generation"
_UNBATCHED = "needs continuous batching; this model runs stateful"
_OR_NO_CACHING = "or serve the model with --enable_prefix_caching false"
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_ALWAYS: dict[tuple[str, ...], str] = {
    ("best_of", "stream"): "a beam search cannot be streamed",
    ("best_of", "penalty"): "a beam search cannot apply a frequency, presence or repetition penalty",
    ("best_of", "top_logprobs"): "a beam search does not list the likeliest tokens",
    ("best_of", "logit_bias", "logprobs"): "a beam search with logit_bias gives no logprobs",
    ("assistant_confidence_threshold", "num_assistant_tokens"): "cannot be set together with num_assistant_tokens",
    # The engine would go on past the grammar's end with the first two, and pass over it with the third.
    ("ignore_eos", "grammar"): _UNGUIDABLE,
    ("min_tokens", "grammar"): _UNGUIDABLE,
    ("best_of", "grammar"): _UNGUIDABLE,
}


def restricted(
    limits: Limits,
    draft: DraftSettings | None,
    *,
    caches_prefixes: bool = False,
    has_negative_ids: bool = False,
    why_no_hook: str | None = None,
    why_no_prompt_scores: str | None = None,
) -> Limits:
    conflicts = _ALWAYS.copy()
    if why := why_no_hook or why_no_prompt_scores:
        conflicts["prompt_logprobs",] = f"this model gives no logprobs for a prompt, because {why}"
    if why_no_hook:
        why = f"needs the model's logits, which the server cannot reach, because {why_no_hook}"
        conflicts |= {("top_logprobs",): why, ("logit_bias",): why}
    if limits.backend == "stateful":
        conflicts |= {("logprobs",): _UNBATCHED, ("best_of",): _UNBATCHED}
    elif limits.speculation:
        conflicts["best_of",] = "a beam search cannot use this model's draft model or prompt lookup"
    if caches_prefixes:
        conflicts |= _under_prefix_caching(bool(limits.speculation), has_negative_ids)
    if not draft:
        return replace(limits, conflicts=conflicts)
    if is_npu(limits.device) or is_npu(draft.device):
        # That pipeline picks its tokens without the sampler, which applies grammars.
        conflicts["grammar",] = "guided generation cannot be used with a draft model on an NPU"
    # The engine samples past a grammar when it verifies draft tokens, and EAGLE3 cannot sample at all.
    if draft.eagle3_mode:
        # The engine would look up the model's ids in the draft's smaller vocabulary too, which breaks the pipeline.
        why = "cannot be used with an EAGLE3 draft. Leave it out, or serve the model without that draft"
        conflicts |= {(feature,): why for feature in (*_PENALTIES, "min_tokens")}
        conflicts["grammar",] = f"guided generation {why}"
        # The draft's prompt is the model's without its first token.
        return replace(limits, conflicts=conflicts, greedy="always", min_prompt=2)
    return replace(limits, conflicts=conflicts, greedy="guided")


def _under_prefix_caching(speculates: bool, has_negative_ids: bool) -> dict[tuple[str, ...], str]:
    """A salt needs negative ids, as does the engine's speculation. A repetition penalty can have none."""
    if has_negative_ids and not speculates:
        why = "cannot be used with a repetition penalty, which may be the model's default"
        return {("cache_salt", "repetition_penalty"): f"{why}. Send repetition_penalty: 1, {_OR_NO_CACHING}"}
    conflicts: dict[tuple[str, ...], str] = {
        ("cache_salt",): f"this model's prefix cache cannot keep salts apart. Leave it out, {_OR_NO_CACHING}"
    }
    if has_negative_ids:  # a penalised reply starts again at each token, and these would lose their state
        why = f"with this model's draft model or prompt lookup. Leave one out, {_OR_NO_CACHING}"
        conflicts["repetition_penalty", "grammar"] = f"cannot be used in a guided reply {why}"
        for other in ("frequency_penalty", "presence_penalty"):
            conflicts["repetition_penalty", other] = f"cannot be used beside {other} {why}"
    return conflicts
