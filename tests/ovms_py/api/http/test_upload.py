import asyncio
import json

import pytest
from fastapi import Request

from ovms_py.api import limits
from ovms_py.api.http.body import upload
from ovms_py.errors import RequestError

IMAGE = "A" * 4000


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    small = {"ORDINARY_BODY_BYTES": 100, "BODY_BYTES": 1000, "IMAGE_BYTES": 10_000, "UPLOAD_BYTES": 5000}
    for name, value in small.items():
        monkeypatch.setattr(limits, name, value)


def arriving(value, step=100, *, stalls=False):
    """A request, and the chunks that have yet to be read from it."""
    body = json.dumps(value, indent=1).encode()
    chunks = [body[at : at + step] for at in range(0, len(body), step)]

    async def receive():
        if stalls and not chunks:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": chunks.pop(0), "more_body": stalls or bool(chunks)}

    return Request({"type": "http", "headers": []}, receive), chunks


async def outcome(request):
    try:
        async with upload(request) as body:
            return json.loads(body)
    except RequestError as error:
        return error.status


@pytest.mark.parametrize("step", [7, 100, 10**6])
@pytest.mark.parametrize(
    "part",
    [
        {"image_url": {"url": f"data:image/png;base64,{IMAGE}"}},
        {"image_url": f"data:image/png;base64,{IMAGE}"},
        {"source": {"type": "base64", "data": IMAGE}},
        {"images": [IMAGE[:2000], IMAGE[:2000]]},
    ],
    ids=["chat", "responses", "messages", "ollama"],
)
def test_images_may_take_a_body_past_the_limit_for_text(part, step):
    fits = {"text": "a" * 600, "parts": [part]}
    assert asyncio.run(outcome(arriving(fits, step)[0])) == fits
    assert asyncio.run(outcome(arriving(fits | {"more": "a" * 600}, step)[0])) == 413


def test_the_images_have_a_limit_too(monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 10**6)
    assert asyncio.run(outcome(arriving({"images": [IMAGE] * 3})[0])) == 413


@pytest.mark.parametrize("text", [IMAGE, json.dumps({"url": IMAGE})], ids=["plain", "quoting an image"])
def test_text_is_refused_as_soon_as_it_passes_its_limit(text):
    request, unread = arriving({"content": text})
    assert asyncio.run(outcome(request)) == 413 and len(unread) == 30


def test_uploads_share_their_room_and_give_it_back():
    body = {"url": IMAGE}

    async def run():
        async with upload(arriving(body)[0]):
            beside = [await outcome(arriving(other)[0]) for other in (body, {"text": "a"})]
        return [*beside, await outcome(arriving(body)[0])]

    assert asyncio.run(run()) == [429, {"text": "a"}, body]


def test_large_texts_share_that_room_too(monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 1000)
    large = {"text": "a" * 900}

    async def run():
        async with upload(arriving(large)[0]):
            return [await outcome(arriving(other)[0]) for other in (large, {"text": "a"})]

    assert asyncio.run(run()) == [429, {"text": "a"}]


def test_an_upload_that_stalls_is_ended(monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_STALL_SECONDS", 0.01)
    assert asyncio.run(outcome(arriving({}, stalls=True)[0])) == 408
