"""`ovms-py check`: try a model on each device of this machine, and recommend flags."""

import asyncio
import json
import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace

from ovms_py.cli import one_model
from ovms_py.cli.check.report import Report, Row
from ovms_py.cli.check.trial import Measurements, measure
from ovms_py.engine.genai import devices
from ovms_py.engine.genai.planning.planner import plan_load
from ovms_py.engine.protocol import Load
from ovms_py.errors import SetupError
from ovms_py.kinds import describes_speecht5
from ovms_py.model_files.folder import ModelFolder
from ovms_py.packages import installer
from ovms_py.repository.export.environment import exporter
from ovms_py.settings import ModelSettings, is_npu
from ovms_py.user_cache import user_cache

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
READY_MADE_MODEL = "OpenVINO/Qwen3-0.6B-int4-ov"  # where the exporter is absent: a check is not worth its gigabytes


def check(given: Namespace) -> Report:
    if given.config_path:
        raise SetupError("check tries one model. Name it with --model_path or --source_model, or leave it out.")
    own = one_model.settings(given) if given.model_path or given.source_model else None
    rows: list[Row] = []
    for device in [given.target_device] if given.target_device else devices.supported():
        try:
            settings = own or _default_model(given, device)
        except SetupError as error:
            if not rows:
                raise
            rows.append(Row(device, *_describe(device), rows[0].settings, Measurements(error=str(error))))
            continue
        if is_npu(device) and not given.target_device and describes_speecht5(ModelFolder(settings.path).config):
            continue  # no export of it runs there
        if is_npu(device) and not (given.target_device or _suits_npu(settings, is_own=bool(own))):
            rows.append(Row(device, *_describe(device), settings, None))
        else:  # its name may be a folder's, which a report must not show
            rows += _try_device(device, replace(settings, name="model", device=device))
    source = ModelFolder(rows[0].settings.path).summary.source
    stored_device = own.device if own and not given.target_device else None
    return Report(rows, stored_device or devices.choose(None), expects_calls=not own and source == DEFAULT_MODEL)


def _default_model(given: Namespace, device: str) -> ModelSettings:
    """An NPU needs an export of its own."""
    repository = (given.model_repository_path or user_cache() / "models") / ("for-npu" if is_npu(device) else "")
    flags = vars(given) | {"target_device": device, "model_repository_path": repository}
    try:
        with nullcontext() if exporter.is_ready() else installer.forbidden():
            return one_model.settings(Namespace(**flags | {"source_model": DEFAULT_MODEL}))
    except installer.NotInstalled:
        return one_model.settings(Namespace(**flags | {"source_model": READY_MADE_MODEL}))


def _suits_npu(settings: ModelSettings, *, is_own: bool) -> bool:
    """Not every export in 4 bits does, and an NPU that refuses another is not at fault."""
    record = ModelFolder(settings.path).provenance
    is_made_for_it = bool(record and record.quantisation and record.quantisation.for_npu)
    return not settings.kind.writes_text or is_made_for_it or (is_own and is_npu(settings.device))


def _describe(device: str) -> tuple[str, str | None]:
    """Its name and driver."""
    name, driver = device, None
    with suppress(RuntimeError, OSError):  # the load will say what is wrong with it
        name = devices.full_name(first := devices.first_choice(device))
        driver = devices.driver(first)
    return name, driver


def _try_device(device: str, settings: ModelSettings) -> Iterator[Row]:
    name, driver = _describe(device)
    logger.info("Trying %s", device)
    plain = asyncio.run(measure(settings))
    yield Row(device, name, driver, settings, plain)
    for variant, flags, changed in () if plain.error else _variants(settings, batches=plain.backend == "batching"):
        logger.info("Trying %s with %s", device, variant)
        yield Row(device, name, driver, changed, asyncio.run(measure(changed)), variant, flags)


def _variants(settings: ModelSettings, *, batches: bool) -> Iterator[tuple[str, list[str], ModelSettings]]:
    """Settings that may be faster on this device, each with its name and its flags."""
    if settings.device == "CPU":
        for name, properties in devices.other_core_choices().items():
            changed = replace(settings, plugin_config={**settings.plugin_config, **properties})
            yield name, ["--plugin_config", json.dumps(properties)], changed
    elif batches and settings.enable_draft_tokens is None:
        drafting = replace(settings, enable_draft_tokens=True)
        if (batching := plan_load(Load.alone(drafting)).batching) and batching.proposes_drafts:
            yield "draft tokens", ["--enable_draft_tokens", "true"], drafting
