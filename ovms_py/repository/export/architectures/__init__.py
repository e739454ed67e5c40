"""Adapters for the architectures that optimum exports wrongly or not at all. They have nothing to do with LoRA.

Importing them needs no PyTorch, so the pull can judge a model by its config alone.
"""

from collections.abc import Iterator

from ovms_py.repository.export.architectures import (
    dense_granite,
    eagle3,
    fp8,
    glm,
    hybrid_positions,
    internvl,
    mistral,
    nemotron,
    smolvlm,
)
from ovms_py.repository.export.architectures.adapter import Adapter, Config

# In order: each gets the config that those before it have made.
ADAPTERS = [
    fp8.ADAPTER,
    dense_granite.ADAPTER,
    eagle3.ADAPTER,
    glm.ADAPTER,
    mistral.LANGUAGE_MODEL,
    mistral.INTEGER_POSITIONS,
    nemotron.ADAPTER,
    hybrid_positions.ADAPTER,
    smolvlm.ADAPTER,
    internvl.ADAPTER,
]


def adaptations(config: Config) -> Iterator[tuple[Adapter, Config]]:
    """The adapters that a model goes through, each with the config that it takes."""
    for adapter in ADAPTERS:
        if adapter.applies(config):
            yield adapter, config
            config = adapter.config(config)


def exported_config(config: Config) -> Config:
    """The config that optimum gets."""
    steps = list(adaptations(config))
    return steps[-1][0].config(steps[-1][1]) if steps else config


def has_own_exporter(config: Config) -> bool:
    """Whether it is exported by code of ours, whether or not optimum lists its model type."""
    return any(adapter.register for adapter, _ in adaptations(config))


def has_experts(text_config: Config) -> bool:
    return any(text_config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
