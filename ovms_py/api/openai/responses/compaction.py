"""Compaction: the model sums a conversation up, and the summary then stands for it."""

import base64

from io_processing.vocabulary import well_formed

INSTRUCTION = (
    "Write a summary of our conversation, which will replace it. Say what I asked for, what has been done and found, "
    "and what is left to do. Keep names, numbers and paths exactly. Write only the summary."
)
INTRODUCTION = "This is a summary of our conversation so far. Go on from there.\n\n"
_MARK = "summary:"


def packed(summary: str) -> str:
    """For `encrypted_content`, which clients only hand back. It is encoded, and not secret."""
    return _MARK + base64.b64encode(well_formed(summary).encode()).decode()


def unpacked(content: str) -> str:
    """Raises ValueError."""
    if not content.startswith(_MARK):
        raise ValueError("only the server that wrote this compaction can read it; send the items that it stands for")
    return base64.b64decode(content.removeprefix(_MARK), validate=True).decode()
