"""From a load plan to a back end that has answered a trial request."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from ovms_py.engine.genai.batching.loop import Batching
from ovms_py.engine.genai.load_plan import Findings, LoadPlan, plan_load
from ovms_py.engine.genai.reference import BatchingCheck
from ovms_py.engine.genai.scoring.backends import Embedder, Reranker
from ovms_py.engine.genai.stateful import Stateful
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import Limits, Load
from ovms_py.kinds import EMBEDDINGS, RERANK, TEXT, Kind

logger = logging.getLogger(__name__)


class Backend(Protocol):
    limits: Limits

    def serve(self, link: Link) -> None:
        """Run jobs for ever. An exception means that the pipeline is broken: it ends the process."""


_UNBATCHED: dict[Kind, Callable[[LoadPlan], Backend]] = {TEXT: Stateful, EMBEDDINGS: Embedder, RERANK: Reranker}


def expected_plan(load: Load) -> LoadPlan:
    """As far as it is known without loading the weights, which includes the result of an earlier check at load."""
    plan = plan_load(load)
    fault = plan.batching and BatchingCheck(plan).fault
    return plan_load(load, Findings(batching_fault=fault)) if fault else plan


def load_backend(load: Load) -> Backend:
    """Plans again for as long as trying a plan finds something new. Raises SetupError, or what OpenVINO does."""
    findings = Findings()
    while True:
        plan = plan_load(load, findings)
        outcome = _try_batching(plan, findings) if plan.batching else _UNBATCHED[load.settings.kind](plan)
        if not isinstance(outcome, Findings):
            for decision in plan.decisions:
                if decision.overrules_user:
                    logger.warning("%s runs %s, because %s.", load.settings.name, decision.value, decision.reason)
            return outcome
        findings = outcome


def _try_batching(plan: LoadPlan, findings: Findings) -> Batching | Findings:
    """A back end that is turned down is freed on return, so that the weights are in memory once."""
    assert plan.batching
    check = BatchingCheck(plan)
    check.run_reference()
    if not check.fault:
        try:
            backend = Batching(plan)
            if plan.batching.uses_negative_ids and not backend.reads_negative_ids():
                findings = replace(findings, misreads_negative_ids=True)
                if plan.limits.speculation:
                    return findings
                # Otherwise only the requests that are refused differ, which is not worth loading the weights again.
                backend.limits = replace(backend.limits, conflicts=plan_load(plan.load, findings).limits.conflicts)
            check.compare(backend.complete)
        except RuntimeError as error:
            return replace(findings, batching_fault=f"batching failed for it: {cause(error)}")
        if not check.fault:
            return backend
    return replace(findings, batching_fault=check.fault)
