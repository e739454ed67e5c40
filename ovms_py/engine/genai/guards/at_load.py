"""Guards that narrow a model's settings to those that the engine gets right. The package's docstring has the theory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ovms_py.engine.protocol import Speculation
from ovms_py.settings import SchedulerSettings

_UNBOUNDED = 2**20  # tokens


@dataclass(frozen=True)
class Decision:
    """One decision of a load plan, for people."""

    topic: str
    value: str  # if it overrules the user, the log says "NAME runs VALUE, because REASON"
    reason: str
    overrules_user: bool = False


def first_that_applies(reasons: Mapping[str, object]) -> str | None:
    """For a decision's reason. Each is given with its condition."""
    return next((reason for reason, applies in reasons.items() if applies), None)


@dataclass(frozen=True)
class BatchingSetup:
    """How a model is to be batched. Each guard returns it as it is, or narrowed and with the reason."""

    scheduler: SchedulerSettings  # what admission keeps to
    speculation: Speculation  # by the engine
    is_hybrid: bool
    has_hybrid_draft: bool
    has_eagle3_draft: bool
    takes_images: bool
    engine_overrides: tuple[tuple[str, Any], ...] = ()  # where the engine's own scheduler is told something else
    decisions: tuple[Decision, ...] = ()

    def without_speculation(self, reason: str) -> Self:
        if not self.speculation:
            return self
        value = f"without {'its draft model' if self.speculation == 'draft' else 'prompt lookup'}"
        decision = Decision("Speculative decoding", value, reason, overrules_user=True)
        return replace(self, speculation=None, decisions=(*self.decisions, decision))

    def with_scheduler(self, decision: Decision, **settings: Any) -> Self:
        scheduler = replace(self.scheduler, **settings)
        return (
            self
            if scheduler == self.scheduler
            else replace(self, scheduler=scheduler, decisions=(*self.decisions, decision))
        )

    def with_engine_override(self, decision: Decision, **settings: Any) -> Self:
        overrides = (*self.engine_overrides, *settings.items())
        return replace(self, engine_overrides=overrides, decisions=(*self.decisions, decision))


LoadGuard = Callable[[BatchingSetup], BatchingSetup]


def no_speculation_with_states(setup: BatchingSetup) -> BatchingSetup:
    if not (setup.is_hybrid or setup.has_hybrid_draft):
        return setup
    return setup.without_speculation("a recurrent state cannot take back a rejected token")


def always_cache_states(setup: BatchingSetup) -> BatchingSetup:
    if not setup.is_hybrid:
        return setup
    decision = Decision("Prefix caching", "on", "without it the engine loses a recurrent state between two steps")
    return setup.with_scheduler(decision, enable_prefix_caching=True)


def one_state_per_sequence(setup: BatchingSetup) -> BatchingSetup:
    """The engine keeps one list of a sequence's hashes for its blocks and its checkpoints, whose intervals differ.

    So the nth checkpoint gets the hash of the nth block, and goes to any prompt that shares that much. Equal intervals
    would take a whole state for each block. Split-fuse is off because its prefill advances a state under its old hash.
    """
    if not setup.is_hybrid:
        return setup
    reason = "the engine mixes up its own checkpoints of a recurrent state"
    decision = Decision("Prefill", "in chunks that the server cuts", reason)
    return setup.with_engine_override(
        decision, max_num_batched_tokens=_UNBOUNDED, dynamic_split_fuse=False, cache_interval_multiplier=_UNBOUNDED
    )


def no_caching_with_eviction(setup: BatchingSetup) -> BatchingSetup:
    """Its second job is an EAGLE3 draft, which no test has shown to be safe with the prefix cache."""
    evicts = setup.scheduler.cache_eviction_config is not None
    if not (evicts or (setup.speculation and setup.has_eagle3_draft)):
        return setup
    reason = f"it is not safe with {'cache eviction' if evicts else 'an EAGLE3 draft'}"
    decision = Decision("Prefix caching", "without prefix caching", reason, overrules_user=True)
    return setup.with_scheduler(decision, enable_prefix_caching=False)


def unsplit_prefill_with_draft(setup: BatchingSetup) -> BatchingSetup:
    """With prefix caching, admission cuts a long prompt into chunks that the engine takes whole."""
    if setup.speculation != "draft":
        return setup
    reason = "a model and its draft get out of sync when the engine splits a prefill among others"
    if setup.scheduler.enable_prefix_caching:
        decision = Decision("Prefill", "in chunks that the server cuts", reason)
        return setup.with_engine_override(decision, max_num_batched_tokens=_UNBOUNDED)
    reason = "a draft model needs prefix caching for more"
    return setup.with_scheduler(
        Decision("Sequences", "one request at a time", reason, overrules_user=True), max_num_seqs=1
    )


def unsplit_prefill_with_images(setup: BatchingSetup) -> BatchingSetup:
    if not setup.takes_images:
        return setup
    decision = Decision("Prefill", "never split inside an image", "some models attend both ways within one")
    return setup.with_engine_override(decision, max_num_batched_tokens=_UNBOUNDED)


def always_split_fuse(setup: BatchingSetup) -> BatchingSetup:
    """The user's setting still bounds the length of a prompt."""
    if setup.scheduler.dynamic_split_fuse or not setup.scheduler.enable_prefix_caching or setup.is_hybrid:
        return setup
    decision = Decision("Split-fuse", "on", "without it the engine writes to a shared block and does not copy it first")
    return setup.with_engine_override(decision, dynamic_split_fuse=True)


# In the order in which they apply: those that take something away come first.
LOAD_GUARDS: tuple[LoadGuard, ...] = (
    no_speculation_with_states,
    always_cache_states,
    no_caching_with_eviction,
    one_state_per_sequence,
    unsplit_prefill_with_draft,
    unsplit_prefill_with_images,
    always_split_fuse,
)
