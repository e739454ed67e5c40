"""The engine's own tokenizer, for what runs outside a pipeline."""

from pathlib import Path

import openvino_genai


def load_tokenizer(model: Path) -> openvino_genai.Tokenizer:
    """Raises RuntimeError."""
    return openvino_genai.Tokenizer(model)
