"""One conversion, as the pull describes it to the exporter's processes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from ovms_py.settings import Task

OPTIMUM_TASKS = {
    "text_generation": "text-generation-with-past",
    "embeddings": "feature-extraction",
    "rerank": "text-classification",
}


@dataclass(frozen=True)
class Job:
    task: Task
    source: Path
    output: Path
    arguments: Sequence[str]  # for optimum-cli

    @property
    def trusts_code(self) -> bool:
        return "--trust-remote-code" in self.arguments

    @property
    def scratch(self) -> Path:
        """Beside the output: scratch files are as large as the model, and a system's /tmp is often small."""
        return self.output.with_name("scratch")

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(fields["task"], Path(fields["source"]), Path(fields["output"]), fields["arguments"])
