"""From a conversation to token ids."""

from io_processing.prompt.builder import Prompt, PromptBuilder
from io_processing.prompt.template import ChatTemplate, PromptError

__all__ = ["ChatTemplate", "Prompt", "PromptBuilder", "PromptError"]
