"""A conversation's images: resized for the model and given placeholder tokens in the prompt, or replaced by words.

The libraries that fetch and decode them are imported at the first image, which most servers never get.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from io_processing.conversation import Conversation, Image
from io_processing.prompt import Prompt
from io_processing.prompt.images import with_words
from ovms_py.engine.protocol import PromptImage
from ovms_py.errors import invalid
from ovms_py.model_files.preprocessing.tiling import Tiling
from ovms_py.model_files.preprocessing.vision import VisionInput
from ovms_py.processor import Processor
from ovms_py.settings import ServerSettings
from ovms_py.text.request import question_among

if TYPE_CHECKING:
    import PIL.Image

    from ovms_py.images import Picture

_UNSEEN = "\n[An image is left out here, as the model cannot see it.]\n"
_UNUSABLE = "\n[An image is left out here, as it could not be read.]\n"
_RECENT = 48  # older images are left out, so that no conversation grows into a limit on images


def visible(conversation: Conversation, processor: Processor) -> Conversation:
    """With words in place of the images that the model will not see. A client may send those again at every turn."""
    if not images_of(conversation):
        return conversation
    asked_about = _asked_about(conversation)
    if not processor.takes_images:
        if asked_about:
            reason = ", because ".join(filter(None, ["this model takes text only", processor.why_no_images]))
            # On these words, and no others, Claude Code drops the image and goes on.
            raise invalid(asked_about[0].field, f"could not process image: {reason}")
        return _with_only_images(conversation, ())
    kept = max(_RECENT, len(asked_about))
    return _with_only_images(conversation, {image.field for image in images_of(conversation)[-kept:]})


def _asked_about(conversation: Conversation) -> Sequence[Image]:
    messages = conversation.messages[:-1] if conversation.prefill else conversation.messages
    question = question_among([message.role for message in messages])
    return () if question is None else messages[question].images


def images_of(conversation: Conversation) -> list[Image]:
    return [image for message in conversation.messages for image in message.images]


async def load(conversation: Conversation, server: ServerSettings, salt: str) -> list["Picture | None"]:
    """An image that cannot be used is refused only in the question. Elsewhere it gives None, and becomes words.

    A client sends its history again at every turn, so a refusal there would end the conversation for good.
    """
    if not (images := images_of(conversation)):
        return []

    from ovms_py.images import load_images

    asked_about = {image.field for image in _asked_about(conversation)}
    return await load_images(images, server, salt, optional={image.field for image in images} - asked_about)


def render(
    conversation: Conversation, pictures: Sequence["Picture | None"], processor: Processor
) -> tuple[Prompt, list[PromptImage]]:
    """`pictures` are those of `images_of`. Blocks, and raises InvalidRequest."""
    if not pictures or (vision := processor.vision) is None:
        return processor.render(conversation), []
    usable = {image.field: each for image, each in zip(images_of(conversation), pictures, strict=True) if each}
    conversation = _with_only_images(conversation, usable, _UNUSABLE)
    neighbours = [len(message.images) for message in conversation.messages for _ in message.images]
    kept, tokens = {}, 0
    for image, in_message in reversed(list(zip(images_of(conversation), neighbours, strict=True))):
        one = fitted(usable[image.field], in_message, vision)
        if (tokens := tokens + one.end) > vision.prompt_tokens:
            break
        kept[image.field] = one
    prompt = processor.render(_with_only_images(conversation, kept))
    return placed(prompt, [kept[image.field] for image in prompt.images], processor)


def _with_only_images(conversation: Conversation, fields: Collection[str], words: str = _UNSEEN) -> Conversation:
    messages = [
        with_words(message, lambda image: None if image.field in fields else words) for message in conversation.messages
    ]
    return replace(conversation, messages=messages)


def fitted(picture: "Picture", images_in_message: int, vision: VisionInput) -> PromptImage:
    """Resized as transformers would, and as yet at the start of the prompt, without its frame."""
    import PIL.Image
    import PIL.ImageOps

    original = PIL.Image.frombytes("RGB", (picture.width, picture.height), picture.rgb)
    size, resample = vision.size(original.size, images_in_message), PIL.Image.Resampling(vision.resample)
    if vision.tiling:
        return _tiled(original, vision.tiling(size), resample)
    seen = PIL.ImageOps.fit(original, size, resample) if vision.crops else original.resize(size, resample)
    # Of what the encoder reads, since the engine's cache takes images that come out alike for the same.
    digest = hashlib.sha256(b"%dx%d:" % size + seen.tobytes()).digest()
    sent = seen if vision.keeps_size else original
    return PromptImage(0, vision.tokens(size), sent.width, sent.height, sent.tobytes(), digest)


def _tiled(original: "PIL.Image.Image", tiling: Tiling, resample: "PIL.Image.Resampling") -> PromptImage:
    import PIL.Image

    if tiling.is_transposed:
        flip = PIL.Image.Transpose.TRANSPOSE
        content = original.transpose(flip).resize(tiling.content[::-1], resample).transpose(flip)
    else:
        content = original.resize(tiling.content, resample)
    canvas = PIL.Image.new("RGB", tiling.canvas, tiling.background)
    canvas.paste(content, ((canvas.width - content.width) // 2, (canvas.height - content.height) // 2))
    rgb, overview = canvas.tobytes(), original.resize(tiling.overview, resample).tobytes() if tiling.overview else b""
    digest = hashlib.sha256(repr((tiling.grid, tiling.tile, tiling.margin)).encode() + rgb + overview).digest()
    return PromptImage(0, tiling.tokens, canvas.width, canvas.height, rgb, digest, tiling, overview)


def placed(prompt: Prompt, images: Sequence[PromptImage], processor: Processor) -> tuple[Prompt, list[PromptImage]]:
    """Widen each of the prompt's tags to the length of its fitted image."""
    assert processor.vision
    token, frame = processor.vocabulary.require(processor.vision.tag.token), len(processor.vision.frame) // 2
    ids: list[int] = []
    done: list[PromptImage] = []
    for each in prompt.ids:
        if each == token and len(done) < len(images):
            image = images[len(done)]
            done.append(replace(image, start=len(ids) - frame, end=len(ids) + image.end + frame))
            ids += [token] * image.end
        else:
            ids.append(each)
    return replace(prompt, ids=ids), done
