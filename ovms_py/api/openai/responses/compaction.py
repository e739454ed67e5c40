"""Compaction: the model sums a conversation up, and the summary then stands for it."""

import base64
from collections.abc import Sequence

from io_processing.conversation import SYSTEM_ROLES, Message
from io_processing.vocabulary import well_formed

_INSTRUCTION = (
    "Write a short summary of this conversation, with what is done and what is left to do. "
    "Keep all names, numbers and paths."
)
INTRODUCTION = "This is a summary of our conversation so far. Go on from there.\n\n"
_MARK = "summary:"


def question(messages: Sequence[Message]) -> Message:
    """The turns are quoted, since a small model that is given them as its own goes on with their task instead."""
    turns = []
    for message in messages:
        if message.role not in SYSTEM_ROLES:
            calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
            turns.append(f"{message.role}: " + "\n".join(filter(None, [message.content, *calls])))
    return Message("user", "\n\n".join(["Here is a conversation.", *turns, _INSTRUCTION]))


def packed(summary: str) -> str:
    """For `encrypted_content`, which clients only hand back. It is encoded, and not secret."""
    return _MARK + base64.b64encode(well_formed(summary).encode()).decode()


def unpacked(content: str) -> str:
    """Raises ValueError."""
    if not content.startswith(_MARK):
        raise ValueError("only the server that wrote this compaction can read it; send the items that it stands for")
    return base64.b64decode(content.removeprefix(_MARK), validate=True).decode()
