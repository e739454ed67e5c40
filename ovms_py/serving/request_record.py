"""What becomes known of a request while it runs, for its line in the log."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from ovms_py.errors import RequestError


class Counts(Protocol):
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


@dataclass
class RequestRecord:
    model: str | None = None  # as the client named it
    is_served: bool = False  # whether that is a name of ours
    failure: RequestError | None = None
    counts: list[Counts] = field(default_factory=list)  # one for each prompt
    first_output: tuple[float, int] | None = None  # its time, and its tokens
    last_output: float | None = None


_current: ContextVar[RequestRecord] = ContextVar("request")


def start_record() -> RequestRecord:
    """It is the current one in this task, and in those that it starts."""
    _current.set(record := RequestRecord())
    return record


def current_record() -> RequestRecord:
    """Outside a request, one that nobody reads."""
    return _current.get(None) or RequestRecord()
