"""The application without a model: the shapes of early errors, and what runs on the event loop."""

import asyncio
import logging
import re
import threading
from pathlib import Path
from unittest.mock import ANY

import httpx
import pytest
from fastapi import FastAPI

from ovms_py.api import http
from ovms_py.api.app import create_app
from ovms_py.api.http.request_log import RequestLog
from ovms_py.settings import ServerSettings

KEY = {"x-api-key": "secret"}


def client():
    app = RequestLog(create_app(None, ServerSettings(api_key="secret")), "secret")
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


def send(method, path, headers):
    return asyncio.run(client().request(method, path, headers=headers))


@pytest.mark.parametrize(
    ("status", "method", "suffix", "headers", "openai_type", "code", "anthropic_type"),
    [
        (401, "POST", "", {}, "authentication_error", "invalid_api_key", "authentication_error"),
        (403, "POST", "", {"origin": "null"}, "permission_error", "origin_not_allowed", "permission_error"),
        (404, "POST", "/nowhere", KEY, "invalid_request_error", None, "not_found_error"),
        (405, "PATCH", "", KEY, "invalid_request_error", None, "invalid_request_error"),
        (
            413,
            "POST",
            "",
            KEY | {"content-length": "9" * 9},
            "invalid_request_error",
            "body_too_large",
            "request_too_large",
        ),
    ],
    ids=["401", "403", "404", "405", "413"],
)
def test_an_early_error_has_its_protocols_shape(status, method, suffix, headers, openai_type, code, anthropic_type):
    openai = {"error": {"message": ANY, "type": openai_type, "param": None, "code": code}}
    anthropic = {"type": "error", "error": {"type": anthropic_type, "message": ANY}}
    shapes = {"/v1/chat/completions": openai, "/v1/unload": openai, "/v3/v1/messages": anthropic}
    for path, shape in shapes.items():
        response = send(method, path + suffix, headers)
        assert (response.status_code, response.json()) == (status, shape)
    response = send(method, "/api/chat" + suffix, headers)
    assert (response.status_code, {key: type(it) for key, it in response.json().items()}) == (status, {"error": str})


def test_the_http_layer_names_no_protocol():
    """lint-imports sees only imports."""
    names = re.compile(r"openai|anthropic|ollama|/v\d|/api\b|/health|/metrics|\[DONE\]", re.IGNORECASE)
    found = {file.name: names.findall(file.read_text("utf-8")) for file in Path(http.__file__).parent.glob("*.py")}
    assert "failures.py" in found and not any(found.values()), found


@pytest.fixture
def builds(monkeypatch):
    """The thread of each build of the OpenAPI description."""
    threads, build = [], FastAPI.openapi
    monkeypatch.setattr(FastAPI, "openapi", lambda app: threads.append(threading.current_thread()) or build(app))
    return threads


@pytest.mark.parametrize(("headers", "status"), [({}, 401), (KEY, 404)])
def test_a_refusal_is_logged_without_building_the_description(builds, caplog, headers, status):
    caplog.set_level(logging.INFO)
    assert send("GET", "/v1/private/models", headers).status_code == status
    assert f"GET /v1/*/models {status}" in caplog.text
    assert builds == []


def test_the_description_is_built_once_and_off_the_event_loop(builds):
    async def overlapping():
        async with client() as one:
            return await asyncio.gather(*(one.get("/openapi.json", headers=KEY) for _ in range(3)))

    assert all("/v1/messages" in response.json()["paths"] for response in asyncio.run(overlapping()))
    assert len(builds) == 1 and builds[0] is not threading.current_thread()
