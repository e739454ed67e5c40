"""From the bytes of a request to its validated model."""

import asyncio
from collections.abc import Sequence
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ovms_py.api.http.decoding import decode
from ovms_py.api.http.upload import LARGE_READER, upload
from ovms_py.errors import InvalidRequest, invalid

_SMALL_BYTES = 2**12  # read in about the time that a hop to a thread takes
_LARGE_BYTES = 2**18
_JSON_WORDS = {
    "model_type": "Input should be an object",
    "dict_type": "Input should be an object",
    "model_attributes_type": "Input should be an object",
}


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
        reader = LARGE_READER if len(body) > _LARGE_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(reader, parse, body, model)


def parse(body: bytes | bytearray, model: type[Body]) -> Body:
    data = decode(body)
    if not isinstance(data, dict):
        raise InvalidRequest("The request body must be a JSON object.", code="invalid_json")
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
