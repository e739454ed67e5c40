"""Keeps the encoded images of Gemma and Qwen, which the engine would encode again at each turn.

It takes their images only as pixels, and its own store of encoded ones serves only a chat that it templates itself. So
it loads a stand-in for the encoder: one Python operation, which runs the real encoder on what it has not seen. Only the
CPU plugin can run such an operation.
"""

import hashlib
import logging
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy
import openvino
import openvino.opset15 as op
from cachetools import LRUCache
from numpy.typing import NDArray

from ovms_py.engine.genai.rewrites.logits_hook import runs_in_callers_thread
from ovms_py.engine.genai.rewrites.python_op import OPSET, PythonOp
from ovms_py.engine.genai.rewrites.store import Rewrite
from ovms_py.engine.genai.vision.encoders import role_properties
from ovms_py.engine.genai.vision.inputs import KEPT_BYTES
from ovms_py.engine.genai.vision.token_ids import DigitInput
from ovms_py.engine.protocol import Generate
from ovms_py.model_files.folder import ModelFolder

logger = logging.getLogger(__name__)

_Inputs = dict[str, NDArray[Any]]
_Encoded = NDArray[numpy.float32]  # layers, tokens, width. The layers after the first are Qwen3-VL's deep features

_MASK, _WINDOW_MASK, _WINDOW_ORDER = "attention_mask", "window_attention_mask", "window_index"
_ANY_SHAPE = op.parameter([-1, -1, -1], numpy.float32)


class EncoderHook(PythonOp):
    class_type_info = openvino.DiscreteTypeInfo("EncoderHook", OPSET)
    owner: ClassVar["weakref.ref[KeptImagesInput]"]  # weak, so that the encoder goes when its back end does

    def validate_and_infer_types(self) -> None:
        self.set_output_type(0, openvino.Type.f32, _ANY_SHAPE.partial_shape)

    def clone_with_new_inputs(self, inputs: list[openvino.Output]) -> openvino.Node:
        return _ANY_SHAPE if inputs[0].partial_shape.is_static else EncoderHook(inputs)  # static to learn its shape

    def evaluate(self, outputs: Sequence[openvino.Tensor], inputs: Sequence[openvino.Tensor]) -> bool:
        owner = EncoderHook.owner()
        assert owner
        try:
            encoded = owner.encode([tensor.data for tensor in inputs])
        except Exception:  # the plugin would hide it, and the prompt would get the last image, which may be another's
            logger.exception("An image could not be encoded")
            os._exit(1)
        outputs[0].shape = openvino.Shape(encoded.shape)
        outputs[0].data[:] = encoded
        return True


class KeptImagesInput(DigitInput):
    def __init__(self, folder: ModelFolder, properties: Mapping[str, Any]) -> None:
        super().__init__(folder)
        graph = folder.path / _graph_name(folder)
        self._encoder = openvino.Core().compile_model(graph, "CPU", _encoder_properties(folder, properties))
        self._request = self._encoder.create_infer_request()
        self._recent: LRUCache[tuple[str, bytes], _Encoded] = LRUCache(KEPT_BYTES, lambda kept: kept.nbytes)
        self._salt = ""

    def arguments(self, task: Generate) -> tuple[str, list[openvino.Tensor]]:
        EncoderHook.owner, self._salt = weakref.ref(self), task.sampling.cache_salt
        return super().arguments(task)

    def encode(self, inputs: Sequence[NDArray[Any]]) -> _Encoded:
        named = {port.any_name: given for port, given in zip(self._encoder.inputs, inputs, strict=True)}
        return numpy.concatenate([self._encode_one(image) for image in _each_image(named)], axis=1)

    def _encode_one(self, image: _Inputs) -> _Encoded:
        digest = hashlib.sha256()  # of the encoder's own input, so it does not matter how the engine made that
        for name in sorted(image.keys() - {_MASK, _WINDOW_MASK}):
            digest.update(str(image[name].shape).encode())
            digest.update(image[name].data)
        if (encoded := self._recent.get(key := (self._salt, digest.digest()))) is None:
            # In a thread of its own: called from within the stand-in's inference, it would get one core.
            self._request.start_async(image, share_inputs=True)
            self._request.wait()
            results = [tensor.data for tensor in self._request.output_tensors]
            encoded = numpy.concatenate([each.reshape(-1, *each.shape[-2:]) for each in results], dtype=numpy.float32)
            if encoded.nbytes <= self._recent.maxsize:
                self._recent[key] = encoded
        return encoded


def _each_image(inputs: _Inputs) -> Iterator[_Inputs]:
    """Qwen's encoder gets the patches of all a prompt's images at once, and a mask that keeps the images apart."""
    if (mask := inputs.get(_MASK)) is None:
        yield inputs
        return
    start = 0
    while start < mask.shape[-1]:
        own = slice(start, start + int(numpy.count_nonzero(mask[0, start] == 0)))
        yield {name: _part(name, given, own, mask.shape[-1]) for name, given in inputs.items()}
        start = own.stop


def _part(name: str, given: NDArray[Any], own: slice, patches: int) -> NDArray[Any]:
    if name in (_MASK, _WINDOW_MASK):
        return given[:, own, own]
    if name == _WINDOW_ORDER:  # Qwen2.5-VL's, which counts in tokens from the start of the first image
        first, end = (patch * len(given) // patches for patch in (own.start, own.stop))
        return numpy.asarray(given[first:end] - first)
    return given[own]


def extension() -> object:
    """For the options of a pipeline that loads the stand-in."""
    return openvino.OpExtension(EncoderHook)


def obstacle(folder: ModelFolder, device: str, properties: Mapping[str, Any]) -> str | None:
    if device != "CPU":
        return "only --target_device CPU can keep them"
    if not runs_in_callers_thread(_encoder_properties(folder, properties)):  # adding a request holds the GIL
        return "--plugin_config asks for more than one stream"
    return None


def _role(folder: ModelFolder) -> str:
    """As the engine names the graph that takes the time. Qwen's first one only embeds the patches."""
    return "vision_embeddings_merger" if folder.config["model_type"].startswith("qwen") else "vision_embeddings"


def _graph_name(folder: ModelFolder) -> str:
    return f"openvino_{_role(folder)}_model.xml"


def _encoder_properties(folder: ModelFolder, properties: Mapping[str, Any]) -> dict[str, Any]:
    return role_properties(properties, _role(folder))


def _stand_in(folder: ModelFolder) -> dict[str, openvino.Model]:
    real = openvino.Core().read_model(folder.path / _graph_name(folder))
    given = real.get_parameters()[0]  # the hook takes an input of a fixed shape for a run
    given.set_partial_shape(openvino.PartialShape([openvino.Dimension(), *list(given.partial_shape)[1:]]))
    given.validate_and_infer_types()
    layers = EncoderHook([parameter.output(0) for parameter in real.get_parameters()]).output(0)
    first = op.gather(layers, 0 if len(real.output(0).partial_shape) == 2 else [0], 0)
    results = [first, op.slice(layers, [1], [2**31], [1], [0])][: len(real.outputs)]
    for result, original in zip(results, real.outputs, strict=True):
        result.output(0).set_names(original.names)
    return {_graph_name(folder): openvino.Model(results, real.get_parameters())}


_PURPOSE = "the server encodes each image once, for all the turns of a conversation"
REWRITE = Rewrite("kept-images", 1, _PURPOSE, _stand_in, copies_weights=False)
