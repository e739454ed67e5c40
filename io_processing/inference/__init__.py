"""Learn a format from a chat template: render made-up turns, describe their markup, and prove the description."""

from io_processing.inference.learner import Learner

__all__ = ["Learner"]
