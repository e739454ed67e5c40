"""Errors as Anthropic's clients expect them."""

import re
from typing import Literal

from typing_extensions import TypedDict

from ovms_py.api.http.failures import ErrorFormat
from ovms_py.errors import RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessagesError(TypedDict):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


def error_body(error: RequestError) -> MessagesError:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


ANTHROPIC_ERRORS = ErrorFormat(
    paths=re.compile(r"(/v[13])*/messages(/|$)"),
    body=error_body,
    schema=MessagesError,
    base_url_advice="The base URL of an Anthropic client must end before /v1, which the client adds.",
)
