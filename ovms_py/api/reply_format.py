"""The form that a reply must have. Each server has its own field for it, and every route takes them all."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from ovms_py.api.http.body import RequestModel, decode
from ovms_py.api.http.wire import Json
from ovms_py.errors import InvalidRequest, invalid

_ANY_OBJECT = {"type": "json_object"}
_JSON_TYPES = ("json_object", "json_schema")
_SCHEMA_KEYS = ("json_schema", "schema", "value")  # OpenAI's, llama.cpp's and TGI's
_LABELS = ("name", "description", "strict")  # of OpenAI's wrapper around a schema


class TextOptions(RequestModel):
    format: Json = Field(default={"type": "text"})


class OutputSchema(RequestModel):
    type: Literal["json_schema"] = "json_schema"
    json_schema: Json = Field(alias="schema")


class OutputFormatOptions(RequestModel):
    format: OutputSchema | None = None


class ReplyFormat(RequestModel):
    response_format: Json | None = None
    json_schema: Json | str | None = Field(None, description="A schema for the reply, or its JSON text.")
    format: Json | str | None = Field(None, description='As in Ollama: "json", or a schema.')
    text: TextOptions = Field(TextOptions(), description="As in Responses. Its format wins over response_format.")
    output_config: OutputFormatOptions = Field(OutputFormatOptions(), description="As in Messages.")
    output_format: OutputSchema | None = Field(None, description="The earlier spelling of output_config.format.")

    @field_validator("text", "output_format", mode="before")
    @classmethod
    def _only_objects(cls, given: object, info: ValidationInfo) -> object:
        """Apps have fields of their own under such everyday names."""
        return given if isinstance(given, dict) else cls.model_fields[str(info.field_name)].default

    def enforced_format(self) -> Json | None:
        """As a chat request writes it, or None if the reply is free."""
        asked = list(self._formats())
        # A schema says all that `json_object` does, and clients send the two together.
        asked = [(field, format) for field, format in asked if format != _ANY_OBJECT] or asked
        for field, format in asked[1:]:
            if format != asked[0][1]:
                raise invalid(field, f"{asked[0][0]} asks for another format; send only one")
        match asked:
            case [(_, {"type": "json_schema", "json_schema": wrapper}), *_] if self._asks_to_be_strict():
                return {"type": "json_schema", "json_schema": wrapper | {"strict": True}}
        return asked[0][1] if asked else None

    def _asks_to_be_strict(self) -> bool:
        """The flag stands in OpenAI's wrapper around a schema, or in Responses beside the schema."""
        formats = [self.text.format, self.response_format or {}]
        places = [*formats, *(format.get("json_schema") for format in formats), self.json_schema]
        return any(isinstance(place, dict) and place.get("strict") is True for place in places)

    def _formats(self) -> Iterator[tuple[str, Json]]:
        for field, format in (("text.format", self.text.format), ("response_format", self.response_format)):
            if format and format.get("type") != "text":
                yield from _spelled_out(field, format)
                break
        if output := self.output_config.format or self.output_format:
            yield "output_config.format", _schema_format("output_config.format", {"schema": output.json_schema})
        if self.json_schema not in (None, ""):
            yield "json_schema", _schema_format("json_schema", self.json_schema)
        if isinstance(self.format, dict):
            yield "format", _schema_format("format", {"schema": self.format})
        elif self.format == "json":
            yield "format", _ANY_OBJECT


def _spelled_out(field: str, format: Json) -> Iterator[tuple[str, Json]]:
    """A format for each schema that stands beside the type. Any other format is the grammar's to judge."""
    keys = [key for key in _SCHEMA_KEYS if format.get(key) not in (None, "")]
    if format.get("type") not in _JSON_TYPES:
        yield field, format
    elif format["type"] == "json_object":
        yield field, _ANY_OBJECT
        yield from ((field, _schema_format(field, format[key])) for key in keys if format[key] != {})
    elif keys:
        yield from ((field, _schema_format(field, format[key])) for key in keys)
    else:
        raise invalid(field, "the type json_schema needs a schema")


def _schema_format(field: str, schema: Any) -> Json:
    """`schema` may be JSON text, as SGLang takes it, or stand in OpenAI's wrapper."""
    if isinstance(schema, str):
        try:
            schema = decode(schema.encode())
        except InvalidRequest:
            raise invalid(field, "it must be a JSON schema") from None
    if isinstance(schema, dict) and "schema" in schema:
        schema = schema["schema"]
    elif isinstance(schema, dict) and isinstance(schema.get("name"), str):
        if not (keywords := {key: value for key, value in schema.items() if key not in _LABELS}):
            return _ANY_OBJECT
        schema = {"type": "object"} | keywords
    return {"type": "json_schema", "json_schema": {"schema": schema}}
