"""An adapter expresses a model that the exporter cannot take as an equivalent one that it can."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Config = dict[str, Any]  # as in config.json
# A tensor is read only when it is called for, so that a checkpoint is rewritten in the memory of one shard.
Weights = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class Adapter:
    """`applies` and `config` run in the pull, before any download: they and their modules import no PyTorch."""

    applies: Callable[[Config], bool]
    config: Callable[[Config], Config]
    # Gets the config from before this adapter. None if the tensors need no change.
    weights: Callable[[Config, Weights], Weights] | None = None
    # Tells optimum how to export the new config's model type.
    register: Callable[[], None] | None = None
    # Changes the exported folder.
    finish: Callable[[Path], None] | None = None
