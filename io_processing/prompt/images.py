"""Image placeholders in a prompt, and text to put in place of an image that is left out."""

import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from io_processing.conversation import Image, JsonObject, Message

MARK = f"image{secrets.token_hex(16)}"  # stands for an image while messages are merged and spelled out


@dataclass(frozen=True)
class ImageTag:
    written: str  # by the model's template, for each image
    read: str  # by the model in its place, with one `token`. Any `{number}` counts the images from 0
    token: str  # is repeated, once for each of the image's embeddings

    def spelled_in(self, text: str) -> str:
        """A rendered prompt, with what the model reads in place of each marked or written image."""
        first, *others = text.replace(MARK, self.written).split(self.written)
        text = first + "".join(self.read.format(number=number) + after for number, after in enumerate(others))
        # With no token between them, the engine takes two images for one.
        return re.sub(f"(?<={re.escape(self.token)})(?={re.escape(self.token)})", "\n", text)


def with_words(message: Message, words: Callable[[Image], str | None]) -> Message:
    """Put text where each image was. One for which `words` gives None stays."""
    if not message.images:
        return message
    pieces, kept, done, added = [], [], 0, 0
    for image in message.images:
        if (text := words(image)) is None:
            kept.append(replace(image, at=image.at + added))
        else:
            pieces += [message.content[done : image.at], text]
            done, added = image.at, added + len(text)
    return replace(message, content="".join([*pieces, message.content[done:]]), images=kept)


def as_parts(text: str) -> Iterator[JsonObject]:
    """Marked text, as transformers gives it to a template."""
    for place, piece in enumerate(text.split(MARK)):
        if place:
            yield {"type": "image"}
        if piece:
            yield {"type": "text", "text": piece}
