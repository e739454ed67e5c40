"""Models that differ only in their names share one worker."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ovms_py.settings import ModelSettings


def main_names(models: Sequence[ModelSettings], served: Mapping[str, ModelSettings]) -> dict[str, str]:
    """For each model, the name under which its worker runs. One that runs already keeps its name."""
    ranked = sorted(models, key=lambda model: (served.get(model.name) != model, model.name not in served))
    return {model.name: next(other.name for other in ranked if _are_alike(model, other)) for model in models}


def _are_alike(one: ModelSettings, other: ModelSettings) -> bool:
    return one is other or (one.path == other.path and replace(one, name=other.name) == other)
