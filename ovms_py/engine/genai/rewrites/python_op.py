"""What the hooks share: operations of a graph that are written in Python, which only the CPU plugin can run.

Two traps apply to each. At every run the plugin copies an operation only to learn its shapes, and a copy in Python is
never freed. And the plugin hides an exception in a run, and leaves the last run's outputs in place.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import openvino

OPSET = "ovms_py"


class PythonOp(openvino.Op):  # type: ignore[misc]
    """The engine makes the instances, so a hook keeps its state in its class. A process runs one at a time."""

    class_type_info: ClassVar[openvino.DiscreteTypeInfo]

    def __init__(self, inputs: Sequence[openvino.Output] | None = None) -> None:
        super().__init__(self)
        if inputs is not None:
            self.set_arguments(inputs)
            self.constructor_validate_and_infer_types()

    def get_type_info(self) -> openvino.DiscreteTypeInfo:
        return self.class_type_info

    def visit_attributes(self, visitor: Any) -> bool:
        return True

    def has_evaluate(self) -> bool:
        return True
