"""From an exception to an error response. Its body is for a protocol to write."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ovms_py.api.http.wire import JsonResponse
from ovms_py.errors import RequestError, invalid
from ovms_py.serving.metrics import current_record

log = logging.getLogger(__name__)

RETRY_AFTER_SECONDS = 1
_BUG = "The server failed on this request. Its log has the cause."


@dataclass(frozen=True)
class ErrorFormat:
    """How one protocol reports errors."""

    paths: re.Pattern[str]  # not routes, since a 401 or a 404 comes before any route is chosen
    body: Callable[[RequestError], Mapping[str, Any]]
    schema: type  # of the body, for the OpenAPI description
    base_url_advice: str  # for a client that has missed one of its routes


class Refused(RequestError):
    """A request fails for a reason that only HTTP knows."""

    def __init__(self, status: int, message: str, *, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.status = status


def handle_errors(app: FastAPI, formats: Sequence[ErrorFormat], hint: Callable[[Request], str]) -> None:
    """The first format whose `paths` match writes the body. `hint` may add to the message of a 404."""

    async def answer(request: Request, error: Exception) -> Response:
        match error:
            case HTTPException():
                message = f"{error.detail}: {request.method} {request.scope['path']}"
                if error.status_code == 404 and (advice := hint(request)):
                    message += f". {advice}"
                response = error_response(request.scope, Refused(error.status_code, message))
                response.headers.update(error.headers or {})
                return response
            case RequestValidationError():
                first = error.errors()[0]
                return error_response(request.scope, invalid(str(first["loc"][-1]), first["msg"]))
            case RequestError():
                return error_response(request.scope, error)
            case _:  # Starlette raises it again, and the server logs it then
                return error_response(request.scope, RequestError(_BUG))

    app.state.error_formats = formats
    for kind in (RequestError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, answer)


def error_format(app: FastAPI, path: str) -> ErrorFormat:
    formats: Sequence[ErrorFormat] = app.state.error_formats
    return next(format for format in formats if format.paths.match(path))


def error_response(scope: Scope, error: RequestError) -> Response:
    current_record().failure = error
    response = JsonResponse(error_format(scope["app"], scope["path"]).body(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    if error.status == 408:
        response.headers["Connection"] = "close"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def stream_error(error: Exception) -> RequestError:
    """What to tell a client in mid-stream. The cause of a bug goes to the log instead."""
    if not isinstance(error, RequestError):
        log.error("A request failed unexpectedly", exc_info=error)
        error = RequestError(_BUG)
    current_record().failure = error
    return error
