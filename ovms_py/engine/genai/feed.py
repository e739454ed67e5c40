"""How a prompt is handed to a pipeline."""

from typing import Any

import numpy
import openvino

from ovms_py.engine.protocol import Generate


class Feed:
    """As ids, which a text model takes."""

    hashes_signs = True  # whether the prefix cache tells a negative id from its token

    def is_ready(self, task: Generate) -> bool:
        return True

    def advance(self, task: Generate, *, may_wait: bool) -> Generate:
        """Takes a task that is not ready as far as work in the background has got."""
        return task

    def arguments(self, task: Generate) -> tuple[Any, ...]:
        return (openvino.Tensor(numpy.array([task.prompt], numpy.int64)),)
