"""One conversion, as the pull describes it to the exporter's processes."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from ovms_py.kinds import Kind

CALIBRATION = "calibration"  # the name of its check


@dataclass(frozen=True)
class Conversion:
    kind: Kind
    source: Path
    output: Path
    arguments: Sequence[str]  # for optimum-cli
    calibrates: bool = field(default=False, kw_only=True)
    adapter: Path | None = None  # a LoRA adapter, to be merged into the source
    base: Path | None = None  # once it is merged: the source as it was
    libraries: Mapping[str, Path] = field(default_factory=dict)  # of each stage that needs another transformers

    @property
    def trusts_code(self) -> bool:
        return "--trust-remote-code" in self.arguments

    @property
    def weight_format(self) -> str | None:
        formats = [value for flag, value in pairwise(self.arguments) if flag == "--weight-format"]
        return formats[-1] if formats else None

    @property
    def is_coarse(self) -> bool:
        """Whether it keeps fewer than 8 bits of a weight, or quantises more than the weights."""
        return self.weight_format not in ("fp32", "fp16", "int8")

    @property
    def scratch(self) -> Path:
        """Beside the output: scratch files are as large as the model, and a system's /tmp is often small."""
        return self.output.with_name("scratch")

    @property
    def merged(self) -> Path:
        """Where the source goes once its adapter is merged into it."""
        return self.scratch / "merged"

    @property
    def calibrated(self) -> Path:
        """Where the graph goes that is to replace the output's."""
        return self.scratch / "calibrated"

    def leave(self, name: str, result: object) -> None:
        """For a later stage, or the pull, to take."""
        (self.scratch / name).write_bytes(pickle.dumps(result))

    def take(self, name: str) -> Any:
        return pickle.loads((self.scratch / name).read_bytes())
