"""The conversations of calibration.toml, as the server would put them to one model."""

import json
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from io_processing.conversation import Conversation, Message, Tool, ToolCall
from ovms_py.errors import InvalidRequest
from ovms_py.processor import Processor, read_processor
from ovms_py.settings import ModelSettings


def token_ids(model: Path) -> list[Sequence[int]]:
    processor = read_processor(ModelSettings(model.name, model, text_only=True))
    return [_ids(processor, conversation)[: processor.context_length] for conversation in conversations()]


def conversations() -> list[Conversation]:
    written = tomllib.loads(files(__package__).joinpath("calibration.toml").read_text(encoding="utf-8"))
    return [_conversation(**each) for each in written["conversations"]]


def _conversation(messages: list[dict[str, Any]], tools: str = "[]") -> Conversation:
    turns: list[Message] = []
    unanswered: list[ToolCall] = []
    for number, message in enumerate(messages):
        calls = [
            ToolCall(call["name"], json.dumps(call["arguments"]), f"call{number:03}{index:02}")
            for index, call in enumerate(message.pop("calls", ()))
        ]
        unanswered += calls
        answers = unanswered.pop(0).id if message["role"] == "tool" else ""
        turns.append(Message(**message, tool_calls=calls, tool_call_id=answers))
    return Conversation(turns, [Tool(**tool) for tool in json.loads(tools)])


def _ids(processor: Processor, conversation: Conversation) -> Sequence[int]:
    with suppress(InvalidRequest):  # a base model has no template, and some templates take only one call in a turn
        return processor.render(conversation).ids
    parts = [json.dumps(tool.parameters) for tool in conversation.tools]
    for message in conversation.messages:
        parts += [message.content, *(f"{call.name}({call.arguments})" for call in message.tool_calls)]
    return processor.encode("\n".join(parts), add_special_tokens=True)
