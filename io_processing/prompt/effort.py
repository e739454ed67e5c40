"""Levels of reasoning effort. Clients send theirs unasked, and each template knows only some."""

from collections.abc import Mapping

from io_processing.conversation import Conversation
from io_processing.prompt.adapt import Habits, render
from io_processing.prompt.probe import QUESTION
from io_processing.prompt.template import ChatTemplate, PromptError

VARIABLE = "reasoning_effort"
_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")  # a template that only prints the level names none of them


def nearest_levels(template: ChatTemplate, habits: Habits) -> Mapping[str, str]:
    """For each level, the nearest that the template knows. Of two as near, the higher."""
    known = [level for level in _LEVELS if _is_known(level, template, habits)] if VARIABLE in template.source else []
    return {level: min(reversed(known), key=lambda other: _distance(level, other), default=level) for level in _LEVELS}


def _distance(level: str, other: str) -> tuple[bool, int]:
    """`none` is the last choice for any other level, so that asking for little reasoning does not turn it off."""
    return other == "none" != level, abs(_LEVELS.index(level) - _LEVELS.index(other))


def _is_known(level: str, template: ChatTemplate, habits: Habits) -> bool:
    try:
        render(template, habits, Conversation([QUESTION], template_variables={VARIABLE: level}))
    except PromptError:
        return False
    return level in _USUAL or template.quotes(level)
