"""What genai's pipelines cannot do for a request, stated in their Limits."""

from dataclasses import replace

from ovms_py.engine.protocol import Limits
from ovms_py.settings import DraftSettings

_UNGUIDABLE = "cannot be used with guided generation"
_UNBATCHED = "needs continuous batching; this model runs stateful"
_ALWAYS: dict[tuple[str, ...], str] = {
    ("best_of", "stream"): "a beam search cannot be streamed",
    ("best_of", "penalty"): "a beam search cannot apply a frequency, presence or repetition penalty",
    ("assistant_confidence_threshold", "num_assistant_tokens"): "cannot be set together with num_assistant_tokens",
    # The engine would go on past the grammar's end with the first two, and pass over it with the third.
    ("ignore_eos", "grammar"): _UNGUIDABLE,
    ("min_tokens", "grammar"): _UNGUIDABLE,
    ("best_of", "grammar"): _UNGUIDABLE,
}


def restricted(limits: Limits, draft: DraftSettings | None) -> Limits:
    conflicts = _ALWAYS.copy()
    if limits.backend == "stateful":
        conflicts |= {("logprobs",): _UNBATCHED, ("best_of",): _UNBATCHED}
    elif limits.speculation:
        conflicts["best_of",] = "a beam search cannot use this model's draft model or prompt lookup"
    if not draft:
        return replace(limits, conflicts=conflicts)
    if any(device.startswith("NPU") for device in (limits.device, draft.device or "")):
        # That pipeline picks its tokens without the sampler, which applies grammars.
        conflicts["grammar",] = "guided generation cannot be used with a draft model on an NPU"
    # The engine samples past a grammar when it checks a draft's tokens, and EAGLE3 cannot sample at all.
    return replace(limits, conflicts=conflicts, greedy="always" if draft.eagle3_mode else "guided")


def under_prefix_cache(limits: Limits, *, takes_salts: bool) -> Limits:
    """With what the prefix cache rules out. A salt, and speculation by the engine, each need negative ids."""
    conflicts, remedy = dict(limits.conflicts), "or serve the model with --enable_prefix_caching false"
    if limits.speculation:
        why = f"with this model's draft model or prompt lookup. Leave one out, {remedy}"
        conflicts["repetition_penalty", "grammar"] = f"cannot be used in a guided reply {why}"
        for other in ("frequency_penalty", "presence_penalty"):
            conflicts["repetition_penalty", other] = f"cannot be used beside {other} {why}"
    if limits.speculation or not takes_salts:
        conflicts["cache_salt",] = f"this model's prefix cache cannot keep salts apart. Leave it out, {remedy}"
    else:
        conflicts["cache_salt", "repetition_penalty"] = (
            "cannot be used with a repetition penalty, which may be the model's default. "
            f"Send repetition_penalty: 1, {remedy}"
        )
    return replace(limits, conflicts=conflicts)
