"""Makes a load plan: every decision, once and with its reason. `--inspect_model` prints them.

Some things show only when they are tried. `loading.py` then asks for a new plan, and gives what it found.
"""

from dataclasses import replace
from pathlib import Path

from ovms_py.engine.genai import compile_cache, devices
from ovms_py.engine.genai.guards.at_load import Decision
from ovms_py.engine.genai.load_plan import LoadPlan
from ovms_py.engine.genai.planning.base import BasePlanner
from ovms_py.engine.genai.planning.language import Findings, LanguagePlanner
from ovms_py.engine.genai.planning.speech import SpeechPlanner
from ovms_py.engine.protocol import Limits, Load
from ovms_py.errors import SetupError
from ovms_py.kinds import describes_eagle3


def plan_load(load: Load, findings: Findings | None = None) -> LoadPlan:
    """Loads no weights, and changes no file. Raises SetupError."""
    if describes_eagle3(load.folder.config):
        raise SetupError(f"{load.folder.path} is an EAGLE3 draft. Give it as its main model's --draft_source_model.")
    load.folder.check(needs_detokenizer=load.settings.kind.writes_text)
    if (kind := load.settings.kind).writes_text:
        return _with_compile_cache(LanguagePlanner(load, findings or Findings()).plan())
    return _with_compile_cache((SpeechPlanner if kind.is_speech else _ScoringPlanner)(load).plan())


def _with_compile_cache(plan: LoadPlan) -> LoadPlan:
    """A CPU compiles about as fast as it would read the result."""
    if plan.properties.get("CACHE_DIR") == "" or not devices.accelerators(plan.device):
        return plan
    key = plan.key()  # the GPU plugin's own leaves out KV_CACHE_PRECISION, and would load a model compiled for another
    if named := plan.properties.get("CACHE_DIR"):
        return replace(plan, properties={**plan.properties, "CACHE_DIR": str(Path(named, key))})
    if obstacle := compile_cache.obstacle(key, plan.load.folder.weights_bytes):
        decision = Decision("Compiled model", "without a cache of its compiled form", obstacle, overrules_user=True)
        return replace(plan, decisions=(*plan.decisions, decision))
    folder = str(compile_cache.folder(key))
    decision = Decision("Compiled model", f"kept in {folder}", "no --cache_dir is given")
    return replace(plan, properties={**plan.properties, "CACHE_DIR": folder}, decisions=(*plan.decisions, decision))


class _ScoringPlanner(BasePlanner):
    def plan(self) -> LoadPlan:
        limits = Limits(self._device, "scoring", gpu_bytes=devices.discrete_memory(self._device))
        return LoadPlan(self._load, self._device, self._properties, limits, tuple(self._decisions))
