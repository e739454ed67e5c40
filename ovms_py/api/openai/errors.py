"""Errors as OpenAI's clients expect them."""

import re
from dataclasses import replace

from typing_extensions import TypedDict

from ovms_py.api.http.failures import ErrorFormat
from ovms_py.errors import RequestError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Deeper layers name a field as a chat request does.
_RESPONSES_FIELDS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(TypedDict):
    error: ErrorDetail


def error_body(error: RequestError) -> Error:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def _responses_error_body(error: RequestError) -> Error:
    body = error_body(error)
    if error.param:
        body["error"]["param"] = re.sub(r"^\w+", lambda name: _RESPONSES_FIELDS.get(name[0], name[0]), error.param)
    return body


OPENAI_ERRORS = ErrorFormat(
    paths=re.compile(".*"),
    body=error_body,
    schema=Error,
    base_url_advice="The base URL of an OpenAI client must end in /v1, and hold it once.",
)
RESPONSES_ERRORS = replace(OPENAI_ERRORS, paths=re.compile(".*/responses(/compact)?$"), body=_responses_error_body)
