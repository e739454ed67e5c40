"""Token ids for a vision-language pipeline, which takes only a string, and would tokenize a client's text anew.

The ids are spelled in digits, and a stand-in for the tokenizer reads them back.
"""

import re
from collections.abc import Mapping, Sequence

import numpy
import openvino
import openvino.opset15 as op
import openvino_genai
from numpy.typing import NDArray
from openvino_tokenizers.tokenizer_pipeline import RegexNormalizationStep

from ovms_py.engine.genai.vision.inputs import IdInput
from ovms_py.engine.protocol import Generate, PromptImage
from ovms_py.errors import SetupError
from ovms_py.model_files.code_page import path_for_genai
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import VISION_LANGUAGE_GRAPH
from ovms_py.model_files.preprocessing.tokenizer_json import load_tokenizer_json, token_pieces

_DIGITS, _ZERO = 7, 5_000_000  # ids can be negative


class DigitInput(IdInput):
    def __init__(self, folder: ModelFolder) -> None:
        # Outside an image, as in a reply that is sent back, such a token must not make the engine look for one.
        # As a negative id, which counts from the end of the embedding table, it is the same to the model.
        size = openvino.Core().read_model(folder.path / VISION_LANGUAGE_GRAPH).output(0).partial_shape[2].get_length()
        self._negative = {token: token - size for token in _own_ids(folder).values()}

    def arguments(self, task: Generate) -> tuple[str, list[openvino.Tensor]]:
        """The prompt, and its images. One that it shows twice is encoded once."""
        tags: dict[bytes, str] = {}
        pictures: list[openvino.Tensor] = []
        pieces, done = [], 0
        for image in task.images:
            if image.digest not in tags:
                first = len(pictures)
                pictures += map(openvino.Tensor, self._pictures(image))
                tags[image.digest] = "".join(f"<ov_genai_image_{number}>" for number in range(first, len(pictures)))
            pieces += [self._text(task.prompt[done : image.start]), tags[image.digest]]
            done = image.end
        return "".join([*pieces, self._text(task.prompt[done:])]), pictures

    def _pictures(self, image: PromptImage) -> list[NDArray[numpy.uint8]]:
        """What the engine is handed for it."""
        return [numpy.frombuffer(image.rgb, numpy.uint8).reshape(image.height, image.width, 3).copy()]

    def _text(self, ids: Sequence[int]) -> str:
        return "".join(_digits(self._negative.get(token, token)) for token in ids)


def digit_tokenizer(folder: ModelFolder, image_token: str | None = None) -> openvino.Model:
    """It also reads the tokens that the engine writes for an image, and drops any other text that it adds.

    `image_token` is what the engine writes for each embedding, if that is not the model's own token.
    """
    assert folder.vision
    own = _own_ids(folder)
    written = {image_token: own[folder.vision.tag.token]} if image_token else own
    text = op.parameter([-1], openvino.Type.string)
    parts = op.string_tensor_unpack(text).outputs()
    rules = [(re.escape(name), _digits(token)) for name, token in written.items()]
    for pattern, digits in (*rules, ("[^0-9]+", ""), ("^$", _digits(0))):
        parts = RegexNormalizationStep(pattern, digits).get_ov_subgraph(parts)
    characters = op.reshape(op.convert(parts[2], "i32"), numpy.array([1, -1, _DIGITS]), False)
    places = numpy.array([10**power for power in reversed(range(_DIGITS))], numpy.int32)
    numbers = op.reduce_sum(op.multiply(op.subtract(characters, numpy.int32(ord("0"))), places), 2)
    ids = op.convert(op.subtract(numbers, numpy.int32(_ZERO)), "i64")
    mask = op.broadcast(numpy.int64(1), op.shape_of(ids))
    ids.output(0).set_names({"input_ids"})
    mask.output(0).set_names({"attention_mask"})
    model = openvino.Model([ids, mask], [text])
    for name, value in openvino.Core().read_model(folder.path / "openvino_tokenizer.xml").get_rt_info().items():
        if name.endswith(("_token_id", "_version")):
            model.set_rt_info(value.astype(str), name)
    return model


def _digits(token: int) -> str:
    return str(_ZERO + token)


def vocabulary_of(folder: ModelFolder) -> Mapping[bytes, int]:
    if folder.lacks_openvino_tokenizer:
        pieces = token_pieces(load_tokenizer_json(folder.path, folder.tokenizer_config))
        return {piece: token for token, piece in enumerate(pieces)}
    return dict(openvino_genai.Tokenizer(path_for_genai(folder.path)).get_vocab())


def _own_ids(folder: ModelFolder) -> Mapping[str, int]:
    assert folder.vision
    vision, vocabulary = folder.vision, vocabulary_of(folder)
    if missing := [
        name for name in vision.own_tokens if name.encode() not in vocabulary and name != vision.video_token
    ]:
        raise SetupError(
            f"{folder.path}: the tokenizer lacks {missing[0]}, which an image needs. --text_only serves text."
        )
    # The engine asks for a video token even where the model has none. No token has that id.
    return {name: vocabulary.get(name.encode(), _ZERO - 1) for name in vision.own_tokens}
