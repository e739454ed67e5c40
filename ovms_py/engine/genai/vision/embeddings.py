"""Prompts as embeddings, which the batching pipeline takes where an image needs no positions or masks of its own.

An image is then encoded once for all the turns of a conversation, while the other jobs go on.
"""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import numpy
import openvino
from cachetools import LRUCache

from ovms_py.engine.genai.vision.encoders import Floats, load_encoder, role_properties
from ovms_py.engine.genai.vision.inputs import KEPT_BYTES, IdInput
from ovms_py.engine.protocol import Generate
from ovms_py.model_files.folder import ModelFolder

_WAIT_SECONDS = 0.05


class EmbeddingInput(IdInput):
    def __init__(self, folder: ModelFolder, device: str, properties: Mapping[str, Any]) -> None:
        table = folder.path / "openvino_text_embeddings_model.xml"
        self._table = openvino.Core().compile_model(table, device, role_properties(properties, "text_embeddings"))
        self._encoder, self._thread = load_encoder(folder, device, properties), ThreadPoolExecutor(1, "encoder")
        self._encoding: tuple[bytes, Future[Floats]] | None = None  # with the digest of its image
        self._recent: LRUCache[bytes, bytes] = LRUCache(KEPT_BYTES, len)

    def advance(self, task: Generate, *, may_wait: bool) -> Generate:
        if self._encoding and wait([self._encoding[1]], _WAIT_SECONDS * may_wait).done:
            (digest, encoded), self._encoding = self._encoding, None
            self._recent[digest] = encoded.result().tobytes()
        images = [replace(one, embeddings=one.embeddings or self._recent.get(one.digest)) for one in task.images]
        if not self._encoding and (image := next((one for one in images if not one.embeddings), None)):
            self._encoding = image.digest, self._thread.submit(self._encoder.encode, image)
        return replace(task, images=images)

    def is_ready(self, task: Generate) -> bool:
        return all(image.embeddings for image in task.images)

    def arguments(self, task: Generate) -> tuple[openvino.Tensor]:
        rows = self._table(numpy.array([task.prompt], numpy.int64))[0].astype(numpy.float32, copy=False)
        for image in task.images:
            encoded = numpy.frombuffer(image.embeddings or b"", numpy.float32)
            rows[0, image.start : image.end] = encoded.reshape(-1, rows.shape[2])
        # The prefix cache hashes a few values of each embedding, the first among them. Its last bit gets the sign.
        rows.view(numpy.uint32)[0, :, 0] ^= numpy.array(task.prompt) < 0
        return (openvino.Tensor(rows),)
