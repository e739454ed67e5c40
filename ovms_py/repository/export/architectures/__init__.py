"""The table of adapters. It needs no PyTorch, so a model can be judged by its config alone."""

from collections.abc import Iterator

from ovms_py.repository.export.architectures import (
    dense_granite,
    fp8,
    glm,
    ministral3,
    mistral3,
    nemotron,
    qwen3_5,
    smolvlm,
)
from ovms_py.repository.export.architectures.adapter import Adapter, Config

# Each is offered what those before it have made.
ADAPTERS = [
    fp8.ADAPTER,
    dense_granite.ADAPTER,
    glm.ADAPTER,
    mistral3.ADAPTER,
    ministral3.ADAPTER,
    nemotron.ADAPTER,
    qwen3_5.ADAPTER,
    smolvlm.ADAPTER,
]


def adaptations(config: Config) -> Iterator[tuple[Adapter, Config]]:
    """The adapters that a model goes through, each with the config that it takes."""
    for adapter in ADAPTERS:
        if adapter.applies(config):
            yield adapter, config
            config = adapter.config(config)


def exported_config(config: Config) -> Config:
    """The config that the exporter is shown."""
    steps = list(adaptations(config))
    return steps[-1][0].config(steps[-1][1]) if steps else config


def brings_exporter(config: Config) -> bool:
    """Whether it is exported by code of ours, whether or not optimum lists its model type."""
    return any(adapter.register for adapter, _ in adaptations(config))
