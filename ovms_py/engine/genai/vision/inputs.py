"""How a prompt is handed to a pipeline."""

from typing import Any

import numpy
import openvino

from ovms_py.engine.protocol import Generate

KEPT_BYTES = 256 * 2**20  # of encoded images: about 16,000 tokens for a model of 8B parameters


class IdInput:
    """As ids, which a text model takes. The forms for images derive from this."""

    def is_ready(self, task: Generate) -> bool:
        """False while its images are being encoded in the background."""
        return True

    def advance(self, task: Generate, *, may_wait: bool) -> Generate:
        """The task, with those of its images that have been encoded by now."""
        return task

    def arguments(self, task: Generate) -> tuple[Any, ...]:
        return (openvino.Tensor(numpy.array([task.prompt], numpy.int64)),)
