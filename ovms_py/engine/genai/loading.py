"""Which back end runs a model."""

import logging
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from ovms_py.engine.genai import devices, safe_settings, tuning
from ovms_py.engine.genai.agreement import Agreement
from ovms_py.engine.genai.batching import Batching
from ovms_py.engine.genai.model_files import check_model_files, ignores_positions
from ovms_py.engine.genai.stateful import Stateful
from ovms_py.engine.link import cause
from ovms_py.settings import ModelSettings

logger = logging.getLogger(__name__)

_REMEDY = "A new export may mend that: pull it again with --overwrite_models."


def load(model: ModelSettings, context_length: int | None) -> Any:
    check_model_files(model.path, needs_detokenizer=model.kind.writes_text)
    # NPUW_DEVICES has the NPU pipeline run on other devices, so that no NPU need be present.
    is_emulated = model.device == "NPU" and "NPUW_DEVICES" in tuning.properties(model, "NPU")
    device = "NPU" if is_emulated else devices.choose(model.device)
    backend = resolve_name(model.kind.backend)(model, device, context_length)
    first = devices.first_choice(device)
    backend.limits = replace(backend.limits, on_discrete_gpu=first.startswith("GPU") and devices.is_discrete(first))
    return backend


def language_backend(model: ModelSettings, device: str, context_length: int | None) -> Batching | Stateful:
    model = tuning.tuned(safe_settings.for_images(model, device), device)
    if devices.is_npu(device) and model.pipeline_type != "LM_CB":
        return Stateful(model, device)
    if model.pipeline_type != "LM":
        return _batching_if_right(model, device, context_length)
    if not safe_settings.speculates(model, device):
        return Stateful(model, device)
    # To speculate, the stateful pipeline would batch behind the scenes, with its prefix cache unguarded.
    return _batching_if_right(_one_at_a_time(model, device), device, context_length)


def _one_at_a_time(model: ModelSettings, device: str) -> ModelSettings:
    properties = tuning.properties(model, device)
    properties.pop("MAX_PROMPT_LEN", None)
    return replace(model, plugin_config=properties, scheduler=replace(model.scheduler, max_num_seqs=1))


def _batching_if_right(model: ModelSettings, device: str, context_length: int | None) -> Batching | Stateful:
    backend = _try_batching(model, device, context_length)
    if isinstance(backend, Batching):
        return backend
    stateful = Stateful(safe_settings.without_speculation(model, device, "it needs batching"), device)
    logger.warning("%s runs stateful, one request at a time, because %s", model.name, backend)
    return stateful


def _try_batching(model: ModelSettings, device: str, context_length: int | None) -> Batching | str:
    """Or why not. A back end that is turned down is freed on return."""
    if ignores_positions(model.path):  # where few layers rotate, the error can hide within the tolerance
        return f"its graph ignores position_ids, which batching needs. {_REMEDY}"
    try:
        agreement = Agreement(model, device)
    except (RuntimeError, ChildProcessError) as error:
        return f"batching could not be checked against its stateful graph: {cause(error)}"
    if not agreement.is_refuted:
        try:
            backend = Batching(model, device, context_length)
            agreement.measure(backend.batch)
        except RuntimeError as error:
            return f"batching failed for it: {cause(error)}"
        if not agreement.is_refuted:
            return backend
    return (
        f"batching miscomputes it: log-probabilities differ from its plain graph's by {agreement.difference:.2f}. "
        + _REMEDY
    )
