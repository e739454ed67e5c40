"""From the parts of a message, in any protocol, to its text and images."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from io_processing.conversation import SYSTEM_ROLES, Image, Message, Role
from ovms_py.errors import invalid

# Claude Code opens its system prompt with this note for Anthropic's accounts. It varies, and would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")


@dataclass(frozen=True)
class Unreadable:
    """An attachment that no served model can take, such as a PDF or a recording."""

    kind: str
    field: str


ContentPart = str | Image | Unreadable


def compose(role: Role, parts: Iterable[ContentPart], *, is_question: bool = False) -> Message:
    """Texts are joined with newlines, unless an image stands between them.

    An unreadable attachment is refused only in the question, the user's last message. A client sends its history
    again at every turn, so a refusal there would end the conversation for good.
    """
    texts: list[str] = []
    images: list[Image] = []
    length, follows_text = 0, False
    for part in parts:
        if isinstance(part, Image):
            images.append(replace(part, at=length))
            follows_text = False
            continue
        text = part if isinstance(part, str) else _placeholder(part, is_question)
        if role in SYSTEM_ROLES and not texts and _BILLING_LINE.match(text):
            text = _BILLING_LINE.sub("", text)
            if not text:
                continue
        texts.append(f"\n{text}" if follows_text else text)
        length, follows_text = length + len(texts[-1]), True
    return Message(role, "".join(texts), images=images)


def assistant_turn(parts: Sequence[Message]) -> Message:
    """One turn again, from the reasoning, text and calls that a protocol split it into."""
    images, length = [], 0
    for part in parts:
        images += [replace(image, at=length + image.at) for image in part.images]
        length += len(part.content)
    return Message(
        "assistant",
        content="".join(part.content for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        tool_calls=[call for part in parts for call in part.tool_calls],
        images=images,
    )


def _placeholder(attachment: Unreadable, is_question: bool) -> str:
    if is_question:
        problem = f"not supported: this server takes text and images, and this part is {attachment.kind}"
        raise invalid(f"{attachment.field}.type", problem)
    return f"[Left out: {attachment.kind}, which you cannot read.]"
