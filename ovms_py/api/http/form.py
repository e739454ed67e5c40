"""From a multipart form to its validated model. Starlette's reader would spool a large file to disk."""

from collections.abc import Callable
from typing import Any, NoReturn, get_origin

from fastapi import Request
from pydantic import BaseModel
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from ovms_py.api import limits
from ovms_py.api.http.body import Body, chunks_of, validate
from ovms_py.api.http.failures import Refused
from ovms_py.api.http.wire import Json
from ovms_py.errors import InvalidRequest, invalid

_MEDIA_TYPE = "multipart/form-data"
_FILE = "file"


async def read_form(request: Request, model: type[Body], write: Callable[[bytes], None], max_file_bytes: int) -> Body:
    """The field `file` goes to `write` as it arrives. An empty field counts as absent."""
    media_type, options = parse_options_header(request.headers.get("content-type"))
    if media_type.decode("latin-1") != _MEDIA_TYPE or not options.get(b"boundary"):
        example = "as `curl -F file=@PATH` does. Let your HTTP library set the Content-Type, with its boundary"
        raise Refused(415, f"Send the request as {_MEDIA_TYPE}, {example}.", code="invalid_form")
    form = _Form(write, max_file_bytes)
    if int(request.headers.get("content-length", 0)) > max_file_bytes + limits.FORM_BYTES:
        form.refuse_size()
    try:
        parser, size = MultipartParser(options[b"boundary"], form.callbacks()), 0
        async for chunk in chunks_of(request):
            parser.write(chunk)
            if (size := size + len(chunk)) - form.file_size > limits.FORM_BYTES:
                message = f"Without its file, the form is over the limit of {limits.FORM_BYTES} bytes."
                raise Refused(413, f"{message} The file's field must be named `{_FILE}`.", code="body_too_large")
        if not form.has_ended:
            raise FormParserError
    except FormParserError:
        raise InvalidRequest(f"The request body is not valid {_MEDIA_TYPE}.", code="invalid_form") from None
    if not form.file_size:
        raise invalid(_FILE, "it is missing or empty")
    return validate(_nested(form.fields, model), model)


def describe_form(model: type[BaseModel]) -> Json:
    """For the OpenAPI description of a route that calls `read_form`."""
    schema = model.model_json_schema()
    schema["properties"][_FILE] = {"type": "string", "format": "binary"}
    schema["required"] = [_FILE, *schema.get("required", ())]
    return {"requestBody": {"required": True, "content": {_MEDIA_TYPE: {"schema": schema}}}}


class _Form:
    def __init__(self, write: Callable[[bytes], None], max_file_bytes: int) -> None:
        self.fields: list[tuple[str, bytearray]] = []
        self.file_size, self.has_ended = 0, False
        self._write, self._max_file_bytes = write, max_file_bytes
        self._name, self._header, self._value = "", bytearray(), bytearray()

    def callbacks(self) -> Any:
        return {
            "on_part_begin": lambda: setattr(self, "_name", ""),
            "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
            "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
            "on_header_end": self._read_header,
            "on_headers_finished": self._begin_field,
            "on_part_data": lambda data, start, end: self._add(data[start:end]),
            "on_end": lambda: setattr(self, "has_ended", True),
        }

    def refuse_size(self) -> NoReturn:
        message = f"The file is over the limit of {self._max_file_bytes} bytes. Compress it, or send it in parts."
        raise Refused(413, message, code="file_too_large")

    def _read_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._name = parse_options_header(bytes(self._value))[1].get(b"name", b"").decode("latin-1")
        self._header.clear()
        self._value.clear()

    def _begin_field(self) -> None:
        if self._name != _FILE:
            self.fields.append((self._name, bytearray()))
        elif self.file_size:
            raise invalid(_FILE, "send one file in each request")

    def _add(self, data: bytes) -> None:
        if self._name != _FILE:
            self.fields[-1][1].extend(data)
            return
        self.file_size += len(data)
        if self.file_size > self._max_file_bytes:
            self.refuse_size()
        self._write(data)


def _nested(fields: list[tuple[str, bytearray]], model: type[BaseModel]) -> Json:
    """Clients write a list as `name[]`, as `name[0]` or by repeating `name`, and an object as `name[key]`."""
    data: Json = {}
    for label, value in fields:
        name, _, key = label.removesuffix("]").partition("[")
        if not value or name not in model.model_fields:
            continue
        try:
            text = value.decode()
        except UnicodeDecodeError:
            raise invalid(name, "it is not valid UTF-8") from None
        if get_origin(model.model_fields[name].annotation) is list:
            data.setdefault(name, []).append(text)
        elif key:
            data[name] = (before if isinstance(before := data.get(name), dict) else {}) | {key: text}
        else:
            data[name] = text
    return data
