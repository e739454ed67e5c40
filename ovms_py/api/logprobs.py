"""Log-probabilities: how a request asks for them, how many it may have, and how a token is written."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from ovms_py.api import limits
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json
from ovms_py.text.request import Request, TokenLogprob

_LEAST = -9999.0  # JSON has no minus infinity; this is what OpenAI sends


class LogprobFields(RequestModel):
    logprobs: bool = False
    top_logprobs: int = Field(
        0, ge=0, le=limits.TOP_LOGPROBS, description="Also list so many of the likeliest tokens. Implies logprobs."
    )

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0


def bounded(requests: Sequence[Request], context_length: int | None) -> Sequence[Request]:
    """Ends the choices of one reply where their alternatives reach the limit, if the context does not do it sooner."""
    sampling = requests[0].sampling
    if sampling.top_logprobs <= 1:
        return requests
    most = limits.LOGPROBS // (sampling.top_logprobs * sum(request.n for request in requests))
    if min(filter(None, (sampling.max_tokens, context_length)), default=most + 1) <= most or sampling.max_tokens == 0:
        return requests
    return [replace(request, sampling=replace(request.sampling, max_tokens=most)) for request in requests]


def finite(token: TokenLogprob) -> float:
    return max(_LEAST, token.logprob)


def token_entry(token: TokenLogprob, *, with_bytes: bool = True) -> Json:
    """As chat completions, Responses and Ollama write it."""

    def one(each: TokenLogprob) -> Json:
        entry = {"token": each.piece.decode(errors="replace"), "logprob": finite(each)}
        return entry | {"bytes": list(each.piece)} if with_bytes else entry

    return one(token) | {"top_logprobs": [one(other) for other in token.top]}
