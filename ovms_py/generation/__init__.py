"""The one path from a request to its reply, which every protocol takes, streamed or not."""

from ovms_py.generation.choice import Event
from ovms_py.generation.language_model import LanguageModel
from ovms_py.generation.reply import Generation

__all__ = ["Event", "Generation", "LanguageModel"]
