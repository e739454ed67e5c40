import asyncio

import httpx
import pytest
from fastapi import Request

from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.form import read_form
from ovms_py.errors import RequestError

FILE = b"\r\n--edg\r\n--" + bytes(range(256))
TYPE = "multipart/form-data; boundary=edge"


class Form(RequestModel):
    text: str = "none"
    items: list[int] = []  # noqa: RUF012
    nested: dict[str, str] | None = None


def body_of(*fields, file=FILE):
    parts = [(name, (None, value)) for name, value in fields] + [("file", ("é.wav", file))] * (file is not None)
    return httpx.Request("POST", "/", files=parts, headers={"content-type": TYPE}).read()


def read(body, step=1000, **headers):
    """The form and its file or the error, and how many bytes were left unread."""
    chunks, file = [body[at : at + step] for at in range(0, len(body), step)], bytearray()

    async def receive():
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    raw = [(name.replace("_", "-").encode(), it.encode()) for name, it in ({"content_type": TYPE} | headers).items()]
    try:
        outcome = (
            asyncio.run(read_form(Request({"type": "http", "headers": raw}, receive), Form, file.extend, 5000)),
            file,
        )
    except RequestError as error:
        outcome = error
    return outcome, sum(map(len, chunks))


@pytest.mark.parametrize("step", [1, 7, 1000])
@pytest.mark.parametrize("labels", [("items[]", "items[]"), ("items", "items"), ("items[0]", "items[1]")])
def test_a_form_is_read_however_it_is_cut_and_spells_its_lists(step, labels):
    fields = [("text", "Grüße\r\n"), *zip(labels, "12", strict=True), ("nested[type]", "x"), ("other", b"\xff")]
    assert read(body_of(*fields), step)[0] == (Form(text="Grüße\r\n", items=[1, 2], nested={"type": "x"}), FILE)


def test_an_empty_field_is_absent():
    assert read(body_of(("text", ""), ("items[]", "")))[0] == (Form(), FILE)


@pytest.mark.parametrize(
    ("body", "headers", "status", "said"),
    [
        (b"{}", {"content_type": "application/json"}, 415, "curl -F"),
        (body_of(), {"content_type": "multipart/form-data"}, 415, "boundary"),
        (body_of(), {"content_encoding": "gzip"}, 415, "compressed"),
        (b"RIFF", {}, 400, "not valid multipart"),
        (body_of()[:-20], {}, 400, "not valid multipart"),
        (body_of(("text", "a"), file=None), {}, 400, "file: it is missing"),
        (body_of(file=b""), {}, 400, "file: it is missing or empty"),
        (body_of(("file", "a")), {}, 400, "one file"),
        (body_of(("text", b"\xff")), {}, 400, "text: it is not valid UTF-8"),
        (body_of(("items[]", "a")), {}, 400, "items[0]: "),
        (body_of(("audio", bytes(300_000))), {}, 413, "must be named `file`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(body, headers, status, said):
    error, _ = read(body, **headers)
    assert error.status == status and said in error.message


def test_a_file_is_refused_as_soon_as_it_is_known_to_be_too_large():
    assert len(read(body_of(file=bytes(5000)))[0][1]) == 5000
    body = body_of(file=bytes(400_000))
    for headers, most_read in (({}, 6000), ({"content_length": str(len(body))}, 0)):
        error, unread = read(body, **headers)
        assert (error.status, error.code, len(body) - unread) == (413, "file_too_large", most_read)
