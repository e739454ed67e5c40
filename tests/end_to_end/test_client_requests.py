"""What editors, RAG stacks and other apps send, on a real model of each kind. The cases are model-labelled."""

import json

import pytest

from scripts.support.checkout import ROOT
from scripts.support.launcher import serve
from scripts.support.tested_models import pulled
from tests.support.pictures import data_url, quarters, saved

pytestmark = pytest.mark.slow

CASES = list(map(json.loads, (ROOT / "tests/cases/client-requests.jsonl").read_text(encoding="utf-8").splitlines()))
ROLES = {"text": "granite", "vision": "vision", "embeddings": "embeddings", "rerank": "rerank"}
CORRUPT = data_url(saved(quarters())[:-40])
# For each route, the field that holds the conversation, and a user's message that shows that image.
SHOWING = {
    "/v1/chat/completions": ("messages", {"content": [{"type": "image_url", "image_url": {"url": CORRUPT}}]}),
    "/v1/responses": ("input", {"content": [{"type": "input_image", "image_url": CORRUPT}]}),
    "/v1/messages": ("messages", {"content": [{"type": "image", "source": {"type": "url", "url": CORRUPT}}]}),
    "/api/chat": ("messages", {"content": "", "images": [CORRUPT.partition(",")[2]]}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("repository") / "config.json"
    entries = [{"config": {"name": kind, "base_path": str(pulled(role))}} for kind, role in ROLES.items()]
    config.write_text(json.dumps({"model_config_list": entries}))
    with serve("--config_path", config, "--load_on_demand") as server:
        yield server


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_request(server, case):
    body = {"model": case["model"]} | case["body"] if "body" in case else None
    response = server.http.request(case.get("method", "POST"), case["route"], json=body, headers=case.get("headers"))
    assert response.status_code == case["status"], response.text
    for path in case.get("has", ()):
        value = response.json()
        for step in path.split("."):
            value = value[int(step) if step.isdecimal() else step]
        assert value is not None, path


@pytest.mark.parametrize("route", SHOWING)
def test_a_corrupt_image_is_refused_once_and_then_left_out(server, route):
    field, shown = SHOWING[route]
    shown, question = shown | {"role": "user"}, {"role": "user", "content": "Is it red?"}

    def ask(*messages):
        limits = {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}, "stream": False}
        return server.http.post(route, json={"model": "vision", field: messages} | limits)

    refusal = ask(shown)
    assert refusal.status_code == 400 and "the image is damaged" in refusal.text
    assert ask(shown, {"role": "assistant", "content": "Hm."}, question).status_code == 200


def test_the_images_beside_a_corrupt_one_are_still_seen(server):
    def showing(*urls):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}

    def prompt(*messages):
        body = {"model": "vision", "messages": messages, "max_tokens": 1, "inspect": True}
        runs = server.http.post("/v1/chat/completions", json=body).json()["inspection"]["prompt"]
        return "".join(run["text"] for run in runs)

    # An app keeps a message that was refused, and adds the next one right after it.
    before, _, after = prompt(showing(CORRUPT), showing(data_url(saved(quarters())))).partition("could not be read")
    assert "<image>" not in before and "<image>" in after
