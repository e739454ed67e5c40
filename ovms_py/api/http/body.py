"""From the bytes of a request to its validated model, within limits. Only images may pass the limit for text."""

import asyncio
import json
import math
import re
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, NoReturn, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from io_processing.vocabulary import well_formed
from ovms_py.api import limits
from ovms_py.api.http.failures import Refused
from ovms_py.errors import InvalidRequest, Overloaded, invalid

_SMALL_BYTES = 2**12  # read in about the time that a hop to a thread takes
_LONGEST_FIELD = 256  # that limits.IMAGE_FIELD can match
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_TOO_DEEP = f"is nested more than {limits.JSON_DEPTH} levels deep"
_JSON_WORDS = {
    "model_type": "Input should be an object",
    "dict_type": "Input should be an object",
    "model_attributes_type": "Input should be an object",
}
# Large bodies take turns, so that they neither hold up the others nor crowd the event loop out of the GIL.
_LARGE_READER = ThreadPoolExecutor(1, "large-body")
_excess: dict[object, int] = {}  # for each large body that is being read, its bytes beyond an ordinary one's


def _describe_nulls(schema: dict[str, Any]) -> None:
    """Tell the OpenAPI description that any optional field may be null."""
    null = {"type": "null"}
    for name, field in schema["properties"].items():
        if (
            name not in schema.get("required", ())
            and field.get("type") != "null"
            and null not in field.get("anyOf", ())
        ):
            about = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
            schema["properties"][name] = {"anyOf": [field, null], **about}


class RequestModel(BaseModel):
    """Part of a request. Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(
        allow_inf_nan=False, protected_namespaces=(), hide_input_in_errors=True, json_schema_extra=_describe_nulls
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, model: type[Body]) -> Body:
    """The content type is not consulted: `curl -d` calls everything a form."""
    async with upload(request) as body:
        if len(body) <= _SMALL_BYTES:
            return parse(body, model)
        reader = _LARGE_READER if len(body) > limits.ORDINARY_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(reader, parse, body, model)


def parse(body: bytes | bytearray, model: type[Body]) -> Body:
    data = decode(body)
    if not isinstance(data, dict):
        raise InvalidRequest("The request body must be a JSON object.", code="invalid_json")
    return validate(data, model)


def validate(data: dict[str, Any], model: type[Body]) -> Body:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # Each branch of a union reports a fault. The one that got furthest is the one that the client meant.
        faults = [(_field(data, fault["loc"], fault["type"] == "missing"), fault) for fault in error.errors()]
        field, fault = max(faults, key=lambda found: (len(found[0]), not found[1]["type"].endswith("_type")))
        problem = _JSON_WORDS.get(fault["type"], fault["msg"].removeprefix("Value error, "))
        raise invalid("".join(field).removeprefix(".") or "body", problem[:500]) from None


def _field(data: Any, location: Sequence[str | int], missing: bool) -> list[str]:
    """The steps of pydantic's location that the client wrote, without the labels of union branches."""
    steps = []
    for step in location[:-1] if missing else location:
        if isinstance(data, dict) and step in data:
            steps.append(f".{step}")
        elif isinstance(data, list) and isinstance(step, int) and step < len(data):
            steps.append(f"[{step}]")
        else:
            continue
        data = data[step]
    return [*steps, f".{location[-1]}"] if missing else steps


@asynccontextmanager
async def upload(request: Request) -> AsyncIterator[bytearray]:
    """The whole body. It counts against limits.UPLOAD_BYTES until the block ends."""
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES + limits.IMAGE_BYTES:
        _too_large()
    body, images = bytearray(), _ImageTally()
    try:
        async for chunk in chunks_of(request):
            body += chunk
            if len(body) > limits.BODY_BYTES + images.size:
                await asyncio.get_running_loop().run_in_executor(_LARGE_READER, images.catch_up, body)
            if len(body) > limits.BODY_BYTES + min(images.size, limits.IMAGE_BYTES):
                _too_large()
            if len(body) > limits.ORDINARY_BODY_BYTES:
                _excess[images] = len(body) - limits.ORDINARY_BODY_BYTES
                if sum(_excess.values()) > limits.UPLOAD_BYTES:
                    raise Overloaded("Too many large requests are arriving. Try again shortly.", code="queue_full")
        yield body
    finally:
        _excess.pop(images, None)


class _ImageTally:
    """How many bytes of a growing body lie in image fields, told without parsing it."""

    def __init__(self) -> None:
        self.size = self._at = 0
        self._closer = b""  # of the field that is open

    def catch_up(self, body: bytearray) -> None:
        while True:
            if self._closer:
                found = body.find(self._closer, self._at)
                end = len(body) if found < 0 else found
                self.size, self._at = self.size + end - self._at, end
                if found < 0:
                    return
                self._closer = b""
            if not (field := limits.IMAGE_FIELD.search(body, self._at)):
                self._at = max(self._at, len(body) - _LONGEST_FIELD)
                return
            self._at, self._closer = field.end(), b"]" if field[0].endswith(b"[") else b'"'


async def chunks_of(request: Request) -> AsyncIterator[bytes]:
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refused(415, "The request body must not be compressed.")
    chunks = request.stream()
    while (chunk := await _next(chunks)) is not None:
        yield chunk


async def _next(chunks: AsyncIterator[bytes]) -> bytes | None:
    try:
        async with asyncio.timeout(limits.UPLOAD_STALL_SECONDS):
            return await anext(chunks, None)
    except TimeoutError:
        message = f"No more of the request body came for {limits.UPLOAD_STALL_SECONDS} seconds."
        raise Refused(408, message, code="body_stalled") from None


def _too_large() -> NoReturn:
    message = f"The request body is over the limit of {limits.BODY_BYTES} bytes, plus {limits.IMAGE_BYTES} for images."
    raise Refused(413, message, code="body_too_large")


def decode(body: bytes | bytearray) -> Any:
    """JSON within the limits, in any encoding that `json.loads` takes. Raises InvalidRequest."""
    try:
        return _checked(json.loads(body, cls=_LimitedDecoder))
    except UnicodeDecodeError as error:
        _refuse(f"is not valid {error.encoding.upper()} at byte {error.start}. Send it as UTF-8")
    except json.JSONDecodeError as error:
        _refuse(f"is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})")
    except RecursionError:
        _refuse(_TOO_DEEP)


class _LimitedDecoder(json.JSONDecoder):
    def __init__(self) -> None:
        # Not strict, as a raw newline in a string has one reading.
        super().__init__(strict=False, parse_int=_integer, parse_float=_finite, parse_constant=_finite)

    def decode(self, text: str) -> Any:  # type: ignore[override]
        # Counted first: the parser cannot stop at a limit, and stalls every other client until it is done.
        if _has_too_many_values(text) and _has_too_many_values(_STRING.sub("", text, count=2 * limits.JSON_VALUES + 4)):
            _refuse(f"holds more than {limits.JSON_VALUES} values")
        return super().decode(text)


def _has_too_many_values(text: str) -> bool:
    return max(text.count(","), text.count("[") + text.count("{") - 1) > limits.JSON_VALUES


def _checked(value: Any, depth: int = 0) -> Any:
    """Refuses what is too deep, and replaces lone surrogates."""
    if depth > limits.JSON_DEPTH:
        _refuse(_TOO_DEEP)
    if isinstance(value, dict):
        return {well_formed(key): _checked(member, depth + 1) for key, member in value.items()}
    if isinstance(value, list):
        return [_checked(member, depth + 1) for member in value]
    return well_formed(value) if isinstance(value, str) else value


def _integer(number: str) -> int:
    if len(number) > limits.NUMBER_LENGTH:
        _refuse(f"holds a number of more than {limits.NUMBER_LENGTH} digits")
    return int(number)


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        _refuse(f"holds {number[:40]}, which is not a finite number")
    return value


def _refuse(problem: str) -> NoReturn:
    raise InvalidRequest(f"The request body {problem}.", code="invalid_json")
