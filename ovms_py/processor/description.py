"""What a model's files say about its language, be they a folder or one GGUF file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ovms_py.processor.tokenizer import Tokenizer


@dataclass(frozen=True)
class TemplateText:
    text: str
    origin: str  # for people


@dataclass(frozen=True)
class Description:
    tokenizer: Tokenizer
    special_tokens: Mapping[str, str]  # `bos_token` and its like
    end_tokens: Sequence[int]
    context_length: int | None
    sampling_defaults: Mapping[str, float]
    templates: Mapping[str, TemplateText]  # under "default" and "tool_use"
    repair: str | None = None  # what was wrong with the files, and has been mended in memory
