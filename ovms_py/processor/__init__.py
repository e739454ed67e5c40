"""Between a model's text and its token ids: the tokenizer, the chat templates, the parsers and the defaults."""

from ovms_py.processor.processor import Processor, read_processor

__all__ = ["Processor", "read_processor"]
