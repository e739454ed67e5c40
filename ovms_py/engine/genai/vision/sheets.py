"""Embeddings for the stateful pipeline, which takes an image only as pixels, and would encode it at each turn.

It also tiles some images otherwise than their model was trained on. So the worker encodes the image, and writes its
embeddings on *sheets*: square pictures, whose pixels are each one number. A stand-in for the encoder reads them back.
The engine is told that the model is InternVL, for which it hands such a picture on unchanged and joins the results.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy
import openvino
import openvino.opset15 as op
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from ovms_py.engine.genai.configs import known_to_cpu
from ovms_py.engine.genai.vision.encoders import Floats, load_encoder
from ovms_py.engine.genai.vision.inputs import KEPT_BYTES
from ovms_py.engine.genai.vision.token_ids import DigitInput
from ovms_py.engine.protocol import PromptImage
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import is_npu

IMAGE_TOKEN = "<IMG_CONTEXT>"  # InternVL's, which the engine writes for each embedding
_ROWS = 64  # the most embeddings on a sheet. Its first pixel tells how many it has


class SheetInput(DigitInput):
    def __init__(self, folder: ModelFolder, device: str, properties: Mapping[str, Any]) -> None:
        super().__init__(folder)
        if is_npu(device):  # as in the engine, an NPU runs only the language model
            device, properties = "CPU", known_to_cpu(properties)
        recent: LRUCache[bytes, Floats] = LRUCache(KEPT_BYTES, lambda rows: rows.nbytes)
        self._encode = cached(recent, lambda image: image.digest)(load_encoder(folder, device, properties).encode)

    def _pictures(self, image: PromptImage) -> list[NDArray[numpy.uint8]]:
        rows = self._encode(image)
        return [sheet(rows[start : start + _ROWS]) for start in range(0, len(rows), _ROWS)]


def sheet(rows: Floats) -> NDArray[numpy.uint8]:
    """Red is a number's exponent, and green and blue are 16 bits of its fraction."""
    side = _side(rows.shape[1])
    values = numpy.zeros(side**2, numpy.float32)
    values[0], values[1 : 1 + rows.size] = len(rows), rows.ravel()
    fractions, exponents = numpy.frexp(values)
    levels = numpy.rint((fractions + 1) * 2**15).clip(max=2**16 - 1).astype(numpy.uint16)
    channels = [(exponents + 128).clip(0, 255), levels >> 8, levels & 255]
    return numpy.stack(channels, -1, dtype=numpy.uint8, casting="unsafe").reshape(side, side, 3)


def reader(width: int) -> openvino.Model:
    """The stand-in. No step leaves the range of the 16-bit floats in which a GPU computes."""
    pixels = op.parameter([1, 3, _side(width), _side(width)], numpy.float32)
    pixels.output(0).set_names({"pixel_values"})
    levels = op.reshape(op.round(pixels), [3, -1], False)
    red, green, blue = (op.gather(levels, channel, 0) for channel in range(3))
    two, half, full = (op.constant(number, numpy.float32) for number in (2, 128, 256))
    values = (green - half + blue / full) / half * op.power(two, red - half)
    rows = op.reshape(op.slice(values, [1], [1 + _ROWS * width], [1]), [1, _ROWS, width], False)
    count = op.convert(op.round(op.gather(values, [0], 0)), "i64")
    return openvino.Model([op.slice(rows, [0], count, [1], [1])], [pixels])


def stand_in_files(folder: ModelFolder) -> dict[str, openvino.Model | bytes]:
    """For the engine to load in place of the real encoder, which it would never run."""
    width = openvino.Core().read_model(folder.path / "openvino_text_embeddings_model.xml").output(0).partial_shape[2]
    unscaled = {"image_mean": [0] * 3, "image_std": [1 / 255] * 3, "size": {"shortest_edge": _side(width.get_length())}}
    settings = {
        "config.json": folder.config | {"model_type": "internvl_chat"},
        "preprocessor_config.json": unscaled,
        "processor_config.json": {},
    }
    encoder = {"openvino_vision_embeddings_model.xml": reader(width.get_length())}
    return {**encoder, **{name: json.dumps(content).encode() for name, content in settings.items()}}


def _side(width: int) -> int:
    return math.isqrt(_ROWS * width) + 1
