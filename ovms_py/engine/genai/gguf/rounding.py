"""The check at load of whether a converted GGUF file bears the CPU's faster arithmetic.

Activations of 8 or 16 bits prefill two to three times as fast as float32. Some models hardly notice, and others lose
several percent of perplexity. Nothing in a file's header tells which.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy

from ovms_py.engine.genai import devices
from ovms_py.engine.genai.grammars import load_tokenizer
from ovms_py.engine.genai.load_plan import FLOAT32, LoadPlan
from ovms_py.engine.genai.reference import ReferenceModel, ResultFile
from ovms_py.engine.link import cause
from ovms_py.engine.process import run_in_subprocess

logger = logging.getLogger(__name__)

# The mean KL divergence from float32, which is the expected rise of the perplexity. With the conversion's own
# rounding of scales, that stays within 1%.
_TOLERANCE = 0.007
_VERSION = 1  # raise it whenever the check changes
_MOST_TOKENS = 256
# It does not repeat itself: where a model is sure of the next token, rounding does not show.
_TEXT = (
    "The ferry left at seven, an hour late, because a lorry had stalled on the ramp. Most passengers went below for "
    "coffee, while a surveyor from the water board stayed on deck with her notes. She had measured 43 wells since "
    "March, and in all but two the level had fallen. Farmers blamed the new bottling plant, whose manager pointed to "
    "three dry winters.\n\nUnder section 12 of the licence, the holder shall keep a record of each withdrawal, and "
    "produce it on request. Failure to do so may lead to a fine, unless the meter was faulty through no neglect.\n\n"
    "def monthly_totals(readings):\n    totals = {}\n    for day, litres in readings:\n"
    "        totals[day.month] = totals.get(day.month, 0) + litres\n    return totals\n\n"
    "Why does salt get into an island's aquifer? Fresh water floats on the denser sea as a lens, so pumping it down "
    "by one metre lets the boundary rise by about forty. Recovery can take decades, even after heavy rain."
)


@dataclass(frozen=True)
class _Measured:
    cpu: str  # a folder may move to another, which rounds otherwise
    divergence: float


class RoundingCheck:
    def __init__(self, plan: LoadPlan) -> None:
        self._plan = plan
        self.fault: str | None = None  # why the model must run in float32
        self._is_due = plan.checks_rounding
        if self._is_due:
            self._file = ResultFile(plan, f"rounding-{_VERSION}")
            for measured in self._file.read(_Measured):
                if measured.cpu == devices.cpu_kind():
                    self._accept(measured)

    def run(self) -> None:
        """In a process of its own, which ends before the back end loads the weights."""
        plan = self._plan
        if not self._is_due:
            return
        own = {name: value for name, value in plan.properties.items() if name != "CACHE_DIR"}
        length = min(_MOST_TOKENS, plan.load.context_length or _MOST_TOKENS)
        work = partial(_divergence, plan.load.folder.path, plan.graph_folder(), own, length)
        try:
            measured = _Measured(devices.cpu_kind(), run_in_subprocess(work))
        except (RuntimeError, ChildProcessError) as error:
            self.fault = f"faster arithmetic could not be checked against it: {cause(error)}"
            return
        logger.info("%s: faster arithmetic diverges from float32 by %.4f", plan.load.settings.name, measured.divergence)
        self._accept(measured)
        self._file.write(measured)

    def _accept(self, measured: _Measured) -> None:
        self._is_due = False
        if not measured.divergence <= _TOLERANCE:  # NaN too
            self.fault = f"faster arithmetic would raise its perplexity by about {measured.divergence:.1%}"


def _divergence(source: Path, rewritten: Path, properties: Mapping[str, Any], length: int) -> float:
    ids = load_tokenizer(source).encode(_TEXT).input_ids.data[0, :length].tolist()
    exact = ReferenceModel(source, "CPU", {**properties, **FLOAT32}).read(ids, last=len(ids))
    rounded = ReferenceModel(rewritten, "CPU", properties).read(ids, last=len(ids))
    return float(numpy.mean([numpy.exp(row) @ (row - other) for row, other in zip(exact, rounded, strict=True)]))
