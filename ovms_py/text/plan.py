"""A request's parameters as tasks for the engine: defaults filled in, and what cannot be honoured refused."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from io_processing.grammar.response_format import answer_schema
from io_processing.prompt import Prompt
from io_processing.prompt.outline import answer_outlines
from ovms_py.engine.protocol import Generate, Limits, PromptImage, Sampling
from ovms_py.engine.scheduler import can_pause, grows, longest_reply
from ovms_py.errors import InvalidRequest, invalid
from ovms_py.processor import Processor
from ovms_py.settings import ModelSettings, ServerSettings
from ovms_py.text.request import Request

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 40}
_GREEDY_BELOW = 1e-5  # dividing logits by less overflows
_UNKNOWN_CONTEXT = 32768
_AMPLE_REPLY = 4096


@dataclass(frozen=True)
class Aids:
    """What the server does to get a better reply out of the model. The defaults are none of it."""

    retries: int = 0
    min_call_probability: float = 0
    thinking_budget: int = -1
    ends_loops: bool = False


def choose_aids(request: Request, prompt: Prompt, server: ServerSettings, limits: Limits) -> Aids:
    """A request that asks for what cannot be had is refused. A default of the server's just does not apply."""
    budget, probability = request.thinking_budget, request.min_tool_call_probability
    if request.sampling.best_of > 1:  # the engine shows nothing of a beam search until it ends
        if probability or request.tool_call_retries or (budget is not None and budget >= 0):
            raise invalid(
                "best_of", "a beam search can have no retries, thinking budget or least probability of a call"
            )
        return Aids()
    if probability is None:
        probability = server.min_tool_call_probability
    if not prompt.tools or request.tool_choice != "auto":
        probability = 0
    # It takes the probabilities, and a grammar that keeps the model from beginning the call again.
    weighed = replace(request, sampling=replace(request.sampling, logprobs=True))
    if probability and (conflict := _conflict(weighed, limits, guided=True)):
        if request.min_tool_call_probability:
            raise invalid("min_tool_call_probability", f"it needs logprobs and a grammar, and {': '.join(conflict)}")
        probability = 0
    retries = server.tool_call_retries if request.tool_call_retries is None else request.tool_call_retries
    return Aids(
        retries=retries if prompt.tools or request.response_format else 0,
        min_call_probability=probability,
        thinking_budget=server.thinking_budget_tokens if budget is None else budget,
        ends_loops=server.enable_loop_guard and not request.sampling.ignore_eos,
    )


def plan(
    request: Request,
    prompt: Prompt,
    images: Sequence[PromptImage],
    grammar: str | None,
    model: ModelSettings,
    processor: Processor,
    limits: Limits,
) -> list[Generate]:
    """A task for each choice, or one for all in a beam search."""
    sampling = _with_defaults(request.sampling, processor)
    # A beam search leaves out the penalties that only the model's defaults ask for.
    check_features(request if sampling.best_of > 1 else replace(request, sampling=sampling), limits, guided=False)
    _check_amounts(request.sampling, model, limits)
    _check_tokens(request, prompt.ids, processor, limits)
    if 0 < len(prompt.ids) < limits.min_prompt:
        raise invalid(request.prompt_field, f"this model's draft needs a prompt of {limits.min_prompt} tokens or more")
    if limits.greedy == "always" or (grammar and limits.greedy == "guided"):
        sampling = replace(sampling, temperature=0)
    max_tokens = _reply_length(request, len(prompt.ids), model, processor, limits)
    seed = secrets.randbits(32) if sampling.seed is None else sampling.seed
    task = Generate(prompt.ids, max_tokens, seed, sampling, grammar, images=images)
    outlines = prompt.outlines or answer_outlines(answer_schema(request.response_format), processor.vocabulary)
    task = replace(task, outlines=outlines, likely_values=prompt.likely_values)
    if sampling.max_tokens is None and limits.cache_tokens and not (can_pause(task, limits) or grows(task, limits)):
        # It reserves all that it may write, and with the whole cache would have to run alone.
        task = replace(task, max_tokens=min(max_tokens, max(limits.cache_tokens // 4, _AMPLE_REPLY)))
    if sampling.best_of > 1:
        return [replace(task, choices=request.n)]
    # Far apart, so that the choices of neighbouring seeds do not coincide.
    return [replace(task, seed=seed + index * 0x9E3779B9) for index in range(request.n)]


def check_features(request: Request, limits: Limits, *, guided: bool) -> None:
    if conflict := _conflict(request, limits, guided=guided):
        feature, why = conflict
        grammar_field = "response_format" if request.response_format else "tools"
        raise invalid(grammar_field if feature == "grammar" else feature, why)


def _conflict(request: Request, limits: Limits, *, guided: bool) -> tuple[str, str] | None:
    """The feature to blame, and the reason, if the back end cannot give all that the request uses."""
    sampling = request.sampling
    uses = vars(sampling) | {
        "best_of": sampling.best_of > 1,
        "penalty": sampling.has_penalty,
        "repetition_penalty": sampling.penalises_repetition,
        "stream": request.stream,
        "grammar": guided,
    }
    for features, why in limits.conflicts.items():
        if all(uses[feature] for feature in features):
            return features[0], why
    return None


def _with_defaults(sampling: Sampling, processor: Processor) -> Sampling:
    defaults: dict[str, Any] = {**_DEFAULTS, **processor.sampling_defaults}
    sampling = replace(sampling, **{name: value for name, value in defaults.items() if getattr(sampling, name) is None})
    if (sampling.temperature or 0) < _GREEDY_BELOW or (sampling.top_p or 0) < _GREEDY_BELOW:
        sampling = replace(sampling, temperature=0)
    end_tokens = () if sampling.ignore_eos else sorted(processor.output_format.end_tokens)
    return replace(sampling, stop_token_ids=(*end_tokens, *sampling.stop_token_ids))


def _check_amounts(sampling: Sampling, model: ModelSettings, limits: Limits) -> None:
    for param, value, limit in (
        ("best_of", sampling.best_of, min(model.best_of_limit or limits.max_beams, limits.max_beams)),
        ("num_assistant_tokens", sampling.num_assistant_tokens, limits.max_speculated),
    ):
        if value and limit and value > limit:
            raise invalid(param, f"{value} is above this model's limit of {limit}")


def _check_tokens(request: Request, prompt: Sequence[int], processor: Processor, limits: Limits) -> None:
    """An id that the weights lack would make the shared step throw."""
    size = min(len(processor.vocabulary), limits.vocabulary_size or len(processor.vocabulary))
    for param, ids in (
        (request.prompt_field, prompt),
        ("stop_token_ids", request.sampling.stop_token_ids),
        ("logit_bias", request.sampling.logit_bias),
    ):
        if (token := max(ids, default=0)) >= size:
            raise invalid(param, f"the token {token} is outside the vocabulary of {size}")


def _reply_length(
    request: Request, prompt_tokens: int, model: ModelSettings, processor: Processor, limits: Limits
) -> int:
    """What is asked for, or the room that is left: agents ask for the same whatever the model."""
    asked = request.sampling.max_tokens

    def too_long(longest: int, context: int, remark: str) -> InvalidRequest:
        # Agents look for these very words before they shorten a conversation.
        message = (
            f"The prompt is too long: {prompt_tokens} tokens > {longest}. "
            f"This model's maximum context length is {context} tokens{remark}."
        )
        return InvalidRequest(message, param=request.prompt_field, code="context_length_exceeded")

    if limits.max_prompt and prompt_tokens > limits.max_prompt:
        raise too_long(
            limits.max_prompt, limits.max_prompt, f" for a prompt. Shorten it, or raise {limits.max_prompt_flag}"
        )
    room = (processor.context_length or prompt_tokens + max(_UNKNOWN_CONTEXT, asked or 0)) - prompt_tokens
    bound_by = ""
    cache_room = longest_reply(limits, prompt_tokens, request.sampling.best_of)
    if cache_room is not None and cache_room < room:
        room, bound_by = cache_room, " with its present KV cache (see --cache_size)"
    if room < (0 if asked == 0 else 1):
        raise too_long(prompt_tokens + room - 1, prompt_tokens + room, bound_by)
    if limits.max_total:
        room = min(room, limits.max_total - prompt_tokens)
    return min(room, model.max_tokens_limit or room, room if asked is None else asked)
