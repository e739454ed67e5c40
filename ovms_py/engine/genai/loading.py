"""From a load plan to a back end that has answered a trial request."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from ovms_py.engine.genai import compile_cache, devices
from ovms_py.engine.genai.batching.loop import Batching, Trial
from ovms_py.engine.genai.device_check import DeviceCheck, Runs
from ovms_py.engine.genai.gguf.store import with_conversions
from ovms_py.engine.genai.load_plan import LoadPlan
from ovms_py.engine.genai.planning.language import Findings
from ovms_py.engine.genai.planning.planner import plan_load
from ovms_py.engine.genai.reference import BatchingCheck, ResultFile, Verdict
from ovms_py.engine.genai.rewrites import logits_hook
from ovms_py.engine.genai.scoring.backends import Embedder, Reranker
from ovms_py.engine.genai.speech.synthesizer import Synthesizer
from ovms_py.engine.genai.speech.whisper import Transcriber
from ovms_py.engine.genai.stateful import Stateful
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import Limits, Load, Trying
from ovms_py.errors import SetupError
from ovms_py.kinds import EMBEDDINGS, RERANK, SPEECH_TO_TEXT, TEXT, TEXT_TO_SPEECH, Kind

logger = logging.getLogger(__name__)

_TRIALS_VERSION = 1  # raise it whenever a trial of Batching's changes


class Backend(Runs, Protocol):
    limits: Limits

    def serve(self, link: Link) -> None:
        """Run jobs for ever. An exception means that the pipeline is broken: it ends the process."""


_UNBATCHED: dict[Kind, Callable[[LoadPlan], Backend]] = {
    TEXT: Stateful,
    EMBEDDINGS: Embedder,
    RERANK: Reranker,
    SPEECH_TO_TEXT: Transcriber,
    TEXT_TO_SPEECH: Synthesizer,
}


def expected_plan(load: Load) -> LoadPlan:
    """As far as it is known without loading the weights, which includes the verdicts of earlier checks at load."""
    plan = plan_load(load := with_conversions(load, makes_them=False))
    if fault := plan.batching and BatchingCheck(plan).fault:
        plan = plan_load(load, Findings(batching_fault=fault))
    if (fault := DeviceCheck(plan).fault) and load.settings.device:
        raise SetupError(fault)
    return expected_plan(replace(load, device_fault=fault)) if fault else plan


def load_backend(load: Load, announce: Callable[[Trying], None] = lambda _: None) -> Backend:
    """Plans again for as long as trying a plan finds something new. Raises SetupError, or what OpenVINO does."""
    load, findings = with_conversions(load, makes_them=True), Findings()
    plan = plan_load(load, findings)
    if not load.settings.device and plan.device != "CPU":
        announce(Trying(plan.device))
    check = DeviceCheck(plan)
    while isinstance(outcome := _try(plan, findings, check), Findings):
        plan = plan_load(load, findings := outcome)
        check = DeviceCheck(plan, earlier=check)
    for decision in plan.decisions:
        if decision.overrules_user:
            logger.warning("%s runs %s, because %s.", load.settings.name, decision.value, decision.reason)
    return outcome


def _try(plan: LoadPlan, findings: Findings, check: DeviceCheck) -> Backend | Findings:
    if check.fault:
        raise SetupError(check.fault)
    if plan.batching and (fault := BatchingCheck(plan).fault):
        return replace(findings, batching_fault=fault)
    if cache := plan.properties.get("CACHE_DIR"):
        compile_cache.make_room(Path(cache), plan.load.folder.weights_bytes)
    check.run_reference(unbatched := _UNBATCHED[plan.load.settings.kind])
    outcome = _try_batching(plan, findings) if plan.batching else unbatched(plan)
    if not isinstance(outcome, Findings):
        check.compare(outcome)
        if check.fault:
            raise SetupError(check.fault)
        outcome.limits = replace(outcome.limits, agreement=check.verdict.detail if check.verdict else None)
    return outcome


def _try_batching(plan: LoadPlan, findings: Findings) -> Batching | Findings:
    """A back end that is turned down is freed on return, so that the weights are in memory once."""
    assert plan.batching
    if plan.batching.has_hook and plan.graph_folder(logits_hook.REWRITE) == plan.graph_folder():
        return replace(findings, hook_fault="the copy of its graph with a hook on the logits could not be made")
    check = BatchingCheck(plan)
    check.run_reference()
    if not check.fault:
        try:
            backend = Batching(plan, partial(_passes, plan, f"widening-{logits_hook.REWRITE.version}"))
            if plan.batching.has_hook and not _passes(plan, f"hook-{logits_hook.REWRITE.version}", backend.hook_works):
                return replace(findings, hook_fault="the hook on its logits failed its trial")
            if plan.batching.uses_negative_ids and not _passes(plan, "negative-ids", backend.reads_negative_ids):
                findings = replace(findings, misreads_negative_ids=True)
                if plan.limits.speculation:
                    return findings
                # Otherwise only the requests that are refused differ, which is not worth loading the weights again.
                backend.limits = replace(backend.limits, conflicts=plan_load(plan.load, findings).limits.conflicts)
            check.compare(backend.complete)
        except RuntimeError as error:
            if plan.batching.has_hook:
                return replace(findings, hook_fault=f"the hook on its logits failed: {cause(error)}")
            return replace(findings, batching_fault=f"batching failed for it: {cause(error)}")
        if not check.fault:
            return backend
    return replace(findings, batching_fault=check.fault)


def _passes(plan: LoadPlan, name: str, trial: Trial) -> bool:
    """A pass is kept for this plan on this CPU, as a folder may move to another. A failure may not last."""
    file = ResultFile(plan, f"{name}-{_TRIALS_VERSION}")
    passed = Verdict(True, f"{devices.full_name('CPU')}, {devices.cpu_integers().name}")
    if passed in file.read(Verdict):
        return True
    if has_passed := trial():
        file.write(passed)
    return has_passed
