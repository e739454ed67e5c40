"""One conversion, as the pull describes it to the exporter's processes."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from ovms_py.kinds import Kind


@dataclass(frozen=True)
class Conversion:
    kind: Kind
    source: Path
    output: Path
    arguments: Sequence[str]  # for optimum-cli

    @property
    def trusts_code(self) -> bool:
        return "--trust-remote-code" in self.arguments

    @property
    def is_coarse(self) -> bool:
        """Whether it keeps fewer than 8 bits of a weight, or quantises more than the weights."""
        formats = [value for flag, value in pairwise(self.arguments) if flag == "--weight-format"]
        return not formats or formats[-1] not in ("fp32", "fp16", "int8")

    @property
    def scratch(self) -> Path:
        """Beside the output: scratch files are as large as the model, and a system's /tmp is often small."""
        return self.output.with_name("scratch")

    def leave(self, name: str, result: object) -> None:
        """For a later stage, or the pull, to take."""
        (self.scratch / name).write_bytes(pickle.dumps(result))

    def take(self, name: str) -> Any:
        return pickle.loads((self.scratch / name).read_bytes())
