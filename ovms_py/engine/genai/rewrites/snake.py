"""Rewrite the sin² of Kokoro's Snake activations as a polynomial.

On a CPU, OpenVINO has no vector kernel for a sine, which so takes a fifth of Kokoro's time. It fuses a polynomial with
the operations around it. The samples change by less than one step of 16-bit audio.
"""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.polynomial import Chebyshev, Polynomial

from ovms_py.engine.genai.rewrites.store import Rewrite
from ovms_py.model_files.folder import ModelFolder

_DEGREE = 5  # as exact as float32


def rewrite(model: ov.Model) -> None:
    """sin²(πr) has the period 1. For r in [-1/2, 1/2] and u = r², it is u times a smooth function of u."""
    smooth = Chebyshev.interpolate(lambda u: (np.pi * np.sinc(np.sqrt(u))) ** 2, _DEGREE, domain=[0, 0.25])
    highest, *others = smooth.convert(kind=Polynomial).coef[::-1].astype(np.float32)
    for power in filter(_is_squared_sine, model.get_ordered_ops()):
        periods = ops.multiply(power.input_value(0).get_node().input_value(0), np.float32(1 / np.pi))
        r = ops.subtract(periods, ops.round(periods, "half_to_even"))
        u = ops.multiply(r, r)
        value = ops.multiply(u, highest)
        for coefficient in others:
            value = ops.multiply(ops.add(value, coefficient), u)
        power.output(0).replace(value.output(0))


def _is_squared_sine(node: ov.Node) -> bool:
    if node.get_type_name() != "Power" or node.get_output_element_type(0) != ov.Type.f32:
        return False
    base, exponent = (value.get_node() for value in node.input_values())
    if exponent.get_type_name() == "Convert":  # from 16-bit weights
        exponent = exponent.input_value(0).get_node()
    is_constant = exponent.get_type_name() == "Constant"
    return bool(base.get_type_name() == "Sin" and is_constant and exponent.get_data().ravel().tolist() == [2])


def _rewritten(folder: ModelFolder) -> dict[str, ov.Model | bytes]:
    assert folder.graph_file
    rewrite(model := ov.Core().read_model(folder.graph_file))
    lexicons = {f"data/{file.name}": file.read_bytes() for file in (folder.path / "data").glob("*.json")}
    return {folder.graph_file.name: model, **lexicons}


REWRITE = Rewrite("snake", 1, "a polynomial is faster than a sine", _rewritten, optional=True)
