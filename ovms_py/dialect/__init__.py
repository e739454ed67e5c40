"""How one model is spoken to and understood: its tokenizer, templates, parsers and defaults."""

from io_processing.prompt import Prompt
from ovms_py.dialect.dialect import Dialect, load_dialect
from ovms_py.dialect.inspection import inspect

__all__ = ["Dialect", "Prompt", "inspect", "load_dialect"]
