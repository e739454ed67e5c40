"""Which model answers a client that asks for one of OpenAI's, as most do until they are told otherwise."""

import re

from ovms_py.errors import NotFound
from ovms_py.kinds import SPEECH_TO_TEXT, TEXT_TO_SPEECH, Kind
from ovms_py.serving.registry import Registry

_OPENAI_NAMES = {
    SPEECH_TO_TEXT: re.compile(r"whisper-1|gpt-(.+-)?transcribe(-.+)?"),
    TEXT_TO_SPEECH: re.compile(r"tts-1(-.+)?|gpt-(.+-)?tts(-.+)?"),
}


def models_of(registry: Registry, kind: Kind) -> list[str]:
    """Without their aliases, in the order of the list of models."""
    return [name for name in registry.names() if (slot := registry.slots.get(name)) and slot.settings.kind == kind]


def model_for(registry: Registry, name: str | None, kind: Kind) -> str:
    """Any other name that is not served is a mistake, which the registry reports."""
    if name and (registry.serves(name) or name in registry.statuses() or not _OPENAI_NAMES[kind].fullmatch(name)):
        return name
    if names := models_of(registry, kind):
        statuses = registry.statuses()
        return next((each for each in names if statuses[each].state != "failed"), names[0])
    message = f"No model for {kind.purpose} is served. Served here: {', '.join(registry.names()) or 'none'}."
    raise NotFound(message, param="model", code="model_not_found")
