"""Errors as Ollama's clients expect them."""

import re

from typing_extensions import TypedDict

from ovms_py.api.http.failures import ErrorFormat
from ovms_py.errors import RequestError

# Deeper layers name a field as a chat request does.
_FIELDS = {"max_tokens": "options.num_predict", "response_format": "format"}
_FIELD_IN_MESSAGE = re.compile(r"^(max_tokens|response_format)(\.json_schema\.schema)?")


class OllamaError(TypedDict):
    error: str


def error_body(error: RequestError) -> OllamaError:
    return {"error": _FIELD_IN_MESSAGE.sub(lambda field: _FIELDS[field[1]], error.message)}


OLLAMA_ERRORS = ErrorFormat(
    paths=re.compile(r"(/v[13])*/api/(?!v[13]/)"),  # /api/v1/... is another protocol's client with a wrong base URL
    body=error_body,
    schema=OllamaError,
    base_url_advice="The base URL of an Ollama client must end before /api, and hold no /v1.",
)
