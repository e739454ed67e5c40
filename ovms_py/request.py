"""What a client asks of a language model and what comes back, whichever protocol carries it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from io_processing.conversation import Conversation, JsonObject


@dataclass(frozen=True)
class Sampling:
    """`None` takes the model's own default, then the server's."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # -1 means all
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    logprobs: bool = False  # of the chosen token; the engine reports no others
    best_of: int = 1  # above 1, the beam width
    length_penalty: float = 1.0
    num_assistant_tokens: int | None = None
    assistant_confidence_threshold: float | None = None
    max_ngram_size: int | None = None


@dataclass(frozen=True)
class NamedTool:
    name: str


@dataclass(frozen=True)
class Request:
    """A conversation goes through the chat template and the parsers. Text or ids are continued as they are."""

    prompt: Conversation | str | Sequence[int]
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1
    stop: Sequence[str] = ()
    include_stop: bool = False
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: JsonObject | None = None  # as a chat request writes it
    skip_special_tokens: bool = True  # False also turns the parsers off
    stream: bool = False

    @property
    def prompt_field(self) -> str:
        return "messages" if isinstance(self.prompt, Conversation) else "prompt"


@dataclass(frozen=True)
class TokenLogprob:
    piece: bytes
    logprob: float


@dataclass(frozen=True)
class Finished:
    """The last event of a choice."""

    reason: Literal["stop", "length", "tool_calls"]
    completion_tokens: int
    reasoning_tokens: int
    stop_string: str | None
    tokens: Sequence[int]  # all that the model wrote
    broken_calls: int = 0  # cut or unreadable, and so sent as content
