"""Conversations to token ids and token ids to replies, without I/O."""

from io_processing.conversation import Content, Event, Reasoning, Tool, ToolCall
from io_processing.output.binding import OutputFormat
from io_processing.output.parser import OutputParser, PiecewiseParser
from io_processing.output.pieces import ArgumentsPiece, CallAbandoned, CallStart
from io_processing.vocabulary import TagError, Vocabulary

__all__ = [
    "ArgumentsPiece",
    "CallAbandoned",
    "CallStart",
    "Content",
    "Event",
    "OutputFormat",
    "OutputParser",
    "PiecewiseParser",
    "Reasoning",
    "TagError",
    "Tool",
    "ToolCall",
    "Vocabulary",
]
