"""What a parser reports."""

from dataclasses import dataclass

from io_processing.conversation import ToolCall


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


Event = Reasoning | Content | ToolCall


@dataclass
class Counts:
    """Calls that were sent, those among them that needed repair, and calls that came back as content."""

    parsed: int = 0
    repaired: int = 0
    broken: int = 0
