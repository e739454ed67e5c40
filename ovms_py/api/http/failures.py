"""Failures, in the shape that each protocol's clients expect."""

import logging
import re
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ovms_py.api.http.hints import base_url_hint
from ovms_py.api.http.wire import Json, JsonResponse
from ovms_py.errors import RequestError, invalid
from ovms_py.serving.metrics import current_record

log = logging.getLogger(__name__)

RETRY_AFTER_SECONDS = 1
_BUG = "The server failed on this request. Its log has the cause."
_MESSAGES_PATH = re.compile(r"(/v[13])*/messages(/|$)")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
# Deeper layers name a field as a chat request does.
_RESPONSES_FIELDS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_OLLAMA_PATH = re.compile(r"(/v[13])*/api/(?!v[13]/)")
_OLLAMA_FIELDS = {"max_tokens": "options.num_predict", "response_format": "format"}
_FIELD_IN_MESSAGE = re.compile(r"^(max_tokens|response_format)(\.json_schema\.schema)?")


class Refused(RequestError):
    """A request fails for a reason that only HTTP knows."""

    def __init__(self, status: int, message: str, *, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.status = status


def expected(error: Exception) -> RequestError:
    """What to tell a client in mid-stream. The cause of a bug goes to the log instead."""
    if not isinstance(error, RequestError):
        log.error("A request failed unexpectedly", exc_info=error)
        error = RequestError(_BUG)
    current_record().failure = error
    return error


def openai_error(error: RequestError) -> Json:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def ollama_error(error: RequestError) -> Json:
    return {"error": _FIELD_IN_MESSAGE.sub(lambda field: _OLLAMA_FIELDS[field[1]], error.message)}


def _error_body(path: str, error: RequestError) -> Json:
    if _OLLAMA_PATH.match(path):
        return ollama_error(error)
    if _MESSAGES_PATH.match(path):
        return anthropic_error(error)
    body = openai_error(error)
    if path.endswith("/responses") and error.param:
        body["error"]["param"] = re.sub(r"^\w+", lambda name: _RESPONSES_FIELDS.get(name[0], name[0]), error.param)
    return body


def error_response(path: str, error: RequestError) -> Response:
    current_record().failure = error
    response = JsonResponse(_error_body(path, error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    if error.status == 408:
        response.headers["Connection"] = "close"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def handle_errors(app: FastAPI) -> None:
    for kind in (RequestError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Any) -> Response:
    path = request.scope["path"]
    match error:
        case HTTPException():
            message = f"{error.detail}: {request.method} {path}"
            if error.status_code == 404 and (hint := base_url_hint(request)):
                message += f". {hint}"
            response = error_response(path, Refused(error.status_code, message))
            response.headers.update(error.headers or {})
            return response
        case RequestValidationError():
            first = error.errors()[0]
            return error_response(path, invalid(str(first["loc"][-1]), first["msg"]))
        case RequestError():
            return error_response(path, error)
        case _:  # Starlette raises it again, and the server logs it then
            return error_response(path, RequestError(_BUG))
