"""LLaVA's prompts as embeddings, which the engine takes for this architecture alone.

An image is then encoded once for all the turns of a conversation, while the other jobs go on.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy
import openvino
from cachetools import LRUCache

from ovms_py.engine.genai.configs import plugin_properties
from ovms_py.engine.genai.vision.inputs import IdInput
from ovms_py.engine.protocol import Generate, PromptImage
from ovms_py.model_files.folder import ModelFolder

ENCODER = "openvino_vision_embeddings_model.xml"
_KEPT_BYTES = 64 * 2**20
_WAIT_MILLISECONDS = 50


class EmbeddingInput(IdInput):
    def __init__(self, folder: ModelFolder, device: str, properties: Mapping[str, Any]) -> None:
        core, known, processor = openvino.Core(), plugin_properties(properties), folder.image_processor
        self._table = core.compile_model(folder.path / "openvino_text_embeddings_model.xml", device, known)
        self._encoder = core.compile_model(folder.path / ENCODER, device, known).create_infer_request()
        self._mean, self._deviation = (numpy.float32(processor[key]) for key in ("image_mean", "image_std"))
        self._encoding: bytes | None = None  # the digest of the image that the encoder is at
        self._recent: LRUCache[bytes, bytes] = LRUCache(_KEPT_BYTES, len)

    def advance(self, task: Generate, *, may_wait: bool) -> Generate:
        if self._encoding and self._encoder.wait_for(_WAIT_MILLISECONDS * may_wait):
            self._recent[self._encoding] = self._encoder.get_output_tensor().data.astype(numpy.float32).tobytes()
            self._encoding = None
        images = [replace(one, embeddings=one.embeddings or self._recent.get(one.digest)) for one in task.images]
        if not self._encoding and (image := next((one for one in images if not one.embeddings), None)):
            self._start_encoding(image)
        return replace(task, images=images)

    def is_ready(self, task: Generate) -> bool:
        return all(image.embeddings for image in task.images)

    def arguments(self, task: Generate) -> tuple[openvino.Tensor]:
        rows = self._table(numpy.array([task.prompt], numpy.int64))[0].astype(numpy.float32, copy=False)
        for image in task.images:
            place = rows[0, image.start : image.end]
            encoded = numpy.frombuffer(image.embeddings or b"", numpy.float32).reshape(-1, place.shape[1])
            if len(encoded) != len(place):
                raise RuntimeError(f"an image has {len(encoded)} tokens, but image_seq_length says {len(place)}")
            place[:] = encoded
        # The prefix cache hashes a few values of each embedding, the first among them. Its last bit gets the sign.
        rows.view(numpy.uint32)[0, :, 0] ^= numpy.array(task.prompt) < 0
        return (openvino.Tensor(rows),)

    def _start_encoding(self, image: PromptImage) -> None:
        pixels = numpy.frombuffer(image.rgb, numpy.uint8).reshape(1, image.height, image.width, 3)
        scaled = (pixels / numpy.float32(255) - self._mean) / self._deviation
        self._encoder.start_async(numpy.ascontiguousarray(scaled.transpose(0, 3, 1, 2)))
        self._encoding = image.digest


def blank_encoder() -> openvino.Model:
    """For the engine to load in place of the real one, which it would never run."""
    pixels = openvino.opset15.parameter([1], numpy.float32)
    return openvino.Model([pixels], [pixels])
