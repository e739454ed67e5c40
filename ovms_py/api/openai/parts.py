"""The parts of a message's content, in chat and in the Responses API. Clients mix the two spellings."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from io_processing.conversation import Image
from ovms_py.api.content import ContentPart, Unreadable
from ovms_py.api.fields import ByType, Items, Text, TextPart, UnknownPart, joined, refuse
from ovms_py.api.http.body import RequestModel


class ImageUrl(RequestModel):
    url: str


class ImagePart(RequestModel):
    type: Literal["image_url", "input_image", "computer_screenshot"]
    file_id: Annotated[None, refuse("this server stores no files; send the image as a data URL")] = None
    image_url: str | ImageUrl = Field(description="A data URL, or an address or path that the server allows.")

    def image(self, field: str) -> Image:
        return Image(self.image_url if isinstance(self.image_url, str) else self.image_url.url, field)


class ThinkingPart(RequestModel):
    """How Mistral's clients send an assistant's reasoning back."""

    type: Literal["thinking"]
    thinking: Text = ""


class EncryptedPart(RequestModel):
    """Only OpenAI's servers can read it. It is left out."""

    type: Literal["encrypted_content"]


class AttachmentPart(RequestModel):
    """Refused in the user's last message. Elsewhere the model reads that it was left out."""

    type: Literal["file", "input_file", "input_audio", "audio_url", "video_url", "input_video_reference"]


Part = Annotated[TextPart | ImagePart | ThinkingPart | EncryptedPart | AttachmentPart | UnknownPart, ByType()]
Parts = str | Items[Part]


def content_parts(content: Parts, field: str) -> Iterator[ContentPart]:
    if isinstance(content, str):
        yield content
        return
    for index, part in enumerate(content):
        match part:
            case TextPart():
                yield part.text
            case ImagePart():
                yield part.image(f"{field}[{index}]")
            case AttachmentPart():
                yield Unreadable(f"an attachment of type {part.type!r}", f"{field}[{index}]")


def reasoning_in(content: Parts) -> str:
    parts = () if isinstance(content, str) else content
    return "".join(joined(part.thinking) for part in parts if isinstance(part, ThinkingPart))
