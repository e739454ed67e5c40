"""Conversations to token ids and token ids to replies, without I/O."""

from io_processing.conversation import Tool, ToolCall
from io_processing.output.events import Content, Event, Reasoning
from io_processing.output.format import OutputFormat
from io_processing.output.parser import OutputParser
from io_processing.vocabulary import TagError, Vocabulary

__all__ = [
    "Content",
    "Event",
    "OutputFormat",
    "OutputParser",
    "Reasoning",
    "TagError",
    "Tool",
    "ToolCall",
    "Vocabulary",
]
