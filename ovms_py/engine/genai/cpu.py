"""How this CPU multiplies 8-bit integers. OpenVINO is asked by trial, which works on every operating system."""

from enum import Enum, auto
from functools import cache

import numpy as np
import openvino as ov
import openvino.opset13 as ops

_CHANNELS, _BRIGHTEST, _WEIGHT = 64, 255, 127


class Integers(Enum):
    AVX2 = auto()  # these two are without VNNI, and add neighbouring products in 16 bits
    AVX512 = auto()
    VNNI = auto()
    AMX = auto()
    OTHER = auto()  # Arm, or x86 before AVX2


@cache
def integers() -> Integers:
    image = ops.parameter([1, _CHANNELS, 1, -1], np.float32)
    bounds = np.float32(0), np.float32(_BRIGHTEST)
    weights = ops.convert(np.full((_CHANNELS, _CHANNELS, 1, 1), _WEIGHT, np.int8), np.float32)
    product = ops.convolution(
        ops.fake_quantize(image, *bounds, *bounds, 256),
        ops.multiply(weights, np.float32(0.5)),
        strides=[1, 1],
        pads_begin=[0, 0],
        pads_end=[0, 0],
        dilations=[1, 1],
    )
    compiled = ov.Core().compile_model(ov.Model([product], [image]), "CPU", {"INFERENCE_NUM_THREADS": 1})
    result = compiled(np.full((1, _CHANNELS, 1, _CHANNELS), _BRIGHTEST, np.float32))[0]
    layers = (node.get_rt_info() for node in compiled.get_runtime_model().get_ops())
    kernels = [layer["primitiveType"].astype(str) for layer in layers if layer["layerType"] == "Convolution"]
    return classify(" ".join(kernels), result.max() / (_CHANNELS * _BRIGHTEST * _WEIGHT * 0.5))


def classify(kernel: str, share: float) -> Integers:
    """`share` is how much of the largest possible sum the kernel got. Sums of 16 bits clip at about half."""
    kernel = kernel.lower()
    if "avx" not in kernel or not kernel.endswith("i8"):
        return Integers.OTHER
    if "amx" in kernel:
        return Integers.AMX
    if share > 0.9:
        return Integers.VNNI
    return Integers.AVX512 if "avx512" in kernel else Integers.AVX2
