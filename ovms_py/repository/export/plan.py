"""Whether a model can be converted, and with which transformers, judged by its config.json alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import Version

from ovms_py.errors import SetupError
from ovms_py.kinds import Kind
from ovms_py.repository.export import architectures
from ovms_py.repository.export.conversion import Bounds, Stage
from ovms_py.repository.export.environment import exporter
from ovms_py.repository.export.stages import NeedsTrust, exporters

# These override optimum-intel's bounds.
_OWN_BOUNDS = {
    # Earlier releases floor Mamba's time step, unlike NVIDIA's code, so only a later one can be the reference.
    "nemotron_h": {Stage.CONVERT: Bounds("5.15.1", "5.15.1"), Stage.REFERENCE: Bounds("5.27.1", "5.27.1")},
}
_READY = "Look for a ready model at https://huggingface.co/OpenVINO."


def transformers_bounds(
    name: str, kind: Kind, config: dict[str, Any], trusts_code: bool = False
) -> dict[Stage, Bounds]:
    """For each stage that loads transformers. Refuses a model that has no exporter."""
    if not isinstance(config.get("model_type"), str):
        raise SetupError(f"{name} cannot be converted: it has no config.json that gives a model_type.")
    bounds = _exporter_bounds(name, kind, config, trusts_code)
    stages = {Stage.CONVERT: bounds, Stage.REFERENCE: bounds, **_OWN_BOUNDS.get(config["model_type"], {})}
    stages |= dict.fromkeys((Stage.MERGE, Stage.CALIBRATE), stages[Stage.REFERENCE])
    # The exporter's release is given a translation of such files, so another must tell what they mean.
    is_saved_by_5 = str(config.get("transformers_version")).startswith("5.")
    if is_saved_by_5 and bounds.newest and Version(bounds.newest).major < 5 and not trusts_code:
        stages[Stage.REFERENCE] = Bounds()
    return stages


def may_run_code(config: dict[str, Any]) -> bool:
    """Not where our own exporter builds on transformers' classes. Nemotron's own code would also need CUDA."""
    return not architectures.has_own_exporter(config) and str(config.get("model_type")) not in _OWN_BOUNDS


def refuse_untrusted_code(name: str, config: dict[str, Any], library: Path | None) -> None:
    """If transformers does not know the model. `library` holds the release to use, unless that is the installed one."""
    if not (_has_own_config_class(config) and may_run_code(config)):
        return
    packages = library or Path(str(exporter.distribution("transformers").locate_file("")))
    tables = [path.read_bytes() for path in packages.glob("transformers/models/auto/*.py")]
    if tables and not any(f'"{config["model_type"]}"'.encode() in table for table in tables):
        raise NeedsTrust(name)


def _exporter_bounds(name: str, kind: Kind, config: dict[str, Any], trusts_code: bool) -> Bounds:
    exported = architectures.exported_config(config)
    model_type, task = str(exported.get("export_model_type") or exported["model_type"]), kind.task_for(exported)
    if not exporters() or (model_type not in exporters() and architectures.has_own_exporter(config)):
        return Bounds()
    if (tasks := exporters().get(model_type)) is None:
        if trusts_code and _has_own_config_class(config):
            return Bounds()  # that class may say that it is of another type
        raise SetupError(f"{name} cannot be converted: optimum-intel has no exporter for {model_type}.\n{_READY}")
    if task not in tasks:
        raise SetupError(
            f"{name} cannot be converted for {kind.name}: optimum-intel exports {model_type} for "
            f"{', '.join(tasks)}, and not for {task}.\n{_READY}"
        )
    bounds = _with_language_model(tasks[task], exported.get("text_config"))
    if not _is_possible(bounds):
        raise SetupError(f"{name} cannot be converted: no release of transformers suits {model_type}.\n{_READY}")
    return bounds


def _with_language_model(outer: Bounds, config: object) -> Bounds:
    """A vision model's language model has an exporter, and bounds, of its own. On a conflict the outer ones win."""
    tasks = exporters().get(str(config.get("model_type")), {}) if isinstance(config, Mapping) else {}
    inner = tasks.get("text-generation-with-past", Bounds())
    both = Bounds(
        max(filter(None, (outer.oldest, inner.oldest)), key=Version, default=None),
        min(filter(None, (outer.newest, inner.newest)), key=Version, default=None),
    )
    return both if _is_possible(both) else outer


def _is_possible(bounds: Bounds) -> bool:
    return not (bounds.oldest and bounds.newest and Version(bounds.oldest) > Version(bounds.newest))


def _has_own_config_class(config: dict[str, Any]) -> bool:
    return isinstance(config.get("auto_map"), dict) and "AutoConfig" in config["auto_map"]
