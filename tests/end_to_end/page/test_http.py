"""The page's files and `inspect`, as any client sees them."""

import mimetypes
from importlib.resources import files

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from ovms_py.api import page
from ovms_py.api.openai.inspection import Inspection
from tests.end_to_end.page.script import REPLIES, SECOND_MODEL, TIP
from tests.support.chat import post_chat, stream_chat

TOOLS = [{"type": "function", "function": {"name": "calculate_tip"}}]
TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def test_every_file_is_served_with_its_type_whatever_the_system_says(monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")  # as the Windows registry often has it
    app = FastAPI()
    app.include_router(page.router)
    root = files("ovms_py")
    for file in root.glob("page/**/*.*"):
        response = TestClient(app).get("/" if file.name == "index.html" else f"/{file.relative_to(root).as_posix()}")
        assert response.content == file.read_bytes()
        assert response.headers["content-type"].partition(";")[0] == TYPES[file.name.rpartition(".")[2]]
        assert response.headers["x-content-type-options"] == "nosniff"
        assert response.headers["content-security-policy"].startswith("default-src 'none';")


@pytest.mark.parametrize("name", ["missing.js", "..%2Fserver.py", "..%5Cserver.py", "index.html", "chat"])
def test_nothing_else_is_served(server, name):
    assert server.http.get(f"/page/{name}").status_code == 404


def test_an_unchanged_file_is_not_sent_again(server):
    known = {"If-None-Match": server.http.head("/page/main.js").headers["etag"]}
    assert server.http.get("/page/main.js", headers=known).status_code == 304
    assert server.http.get("/page/chat/chat.js", headers=known).status_code == 200


def test_an_inspection_comes_only_when_asked_for(server, model):
    assert "inspection" not in post_chat(server, model.cue("call")).json()


def test_an_inspection_holds_the_prompt_and_the_reply(server, model):
    found = post_chat(server, model.cue("spelled"), tools=TOOLS, inspect=True, n=2).json()["inspection"]
    assert Inspection(**found).model_dump() == found
    assert "".join(run["text"] for run in found["prompt"]).endswith(f"user: {model.cue('spelled')}\nassistant:\n")
    assert [(run["kind"], run["text"]) for run in found["reply"]] == [
        ("spelled", "<tool_call>"),
        ("text", f"\n{TIP}\n"),
        ("spelled", "</tool_call>"),
        ("control", "<|im_end|>"),
    ]
    assert (found["tool_parser"], found["broken_calls"]) == ("hermes3", 0)
    assert 0 < found["first_token_seconds"] <= found["last_token_seconds"]


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_has_it_on_its_last_chunk_alone(server, model, include_usage):
    fields = {"model": SECOND_MODEL, "inspect": True, "stream_options": {"include_usage": include_usage}}
    with stream_chat(server, model.cue("greeting"), **fields) as events:
        *others, last = events
    assert not any("inspection" in chunk for chunk in others)
    assert last["inspection"]["reply"][0] == {"kind": "text", "text": REPLIES["greeting"], "id": None}
