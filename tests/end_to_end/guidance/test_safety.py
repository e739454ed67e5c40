"""No schema harms another client, and speculation does not get past a grammar."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest

from scripts.support import playback
from scripts.support.launcher import serve_model
from scripts.support.processes import is_running, wait_until
from tests.support.chat import ENDLESS, post_chat, reply_to, stream_chat, streamed_text

pytestmark = pytest.mark.slow

SCHEMA = {"properties": {"city": {"enum": ["Oslo"]}, "tags": {"items": {"const": "a b"}, "maxItems": 3}}}
SCHEMA["required"] = ["city", "tags"]
STORY = "Once upon a time there was a schema. " * 8
WRONG = '{"city": "Oslo Norway", "tags": ["a b c", "a b c", "a b c", "a b c"]}'


@pytest.fixture(scope="module")
def model():
    return playback.build({"story": STORY, "wrong": WRONG}, "devstral")


def formatted(schema, **options):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **options}}}


def forced(schema, **options):
    function = {"name": "f", "parameters": {"properties": {"a": schema}}, **options}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


REFUSED = [
    (formatted({"type": "string", "pattern": "^.{0,1900}$"}, strict=True), "schema at #/pattern: it is too costly"),
    (formatted({"properties": {"a": {"type": "dict"}}}), "#/properties/a/type"),
    (formatted({"items": {"$ref": "#/$defs/missing"}}), "#/items/$ref"),
    (forced({"enum": []}, strict=True), "'f' at #/properties/a/enum"),
    (forced({"pattern": "(?<=a)b"}, strict=True), "#/properties/a/pattern"),
    ({"response_format": {"type": "grammar", "grammar": "root ::= nowhere"}}, '"nowhere" is not defined'),
]


def test_broken_and_costly_schemas_harm_nobody(model):
    with serve_model(model.folder, "--tool_parser", "devstral") as server, ThreadPoolExecutor(len(REFUSED)) as pool:
        with stream_chat(server, model.cue("story"), **ENDLESS) as events:
            streamed = streamed_text([next(events)])
            answers = [pool.submit(post_chat, server, "Hi", stream=True, **fields) for fields, _ in REFUSED]
            while not all(answer.done() for answer in answers):
                streamed += streamed_text([next(events)])
            with stream_chat(server, model.cue("story")) as later:
                assert streamed_text(later) == STORY
            streamed += streamed_text([next(events)])
        assert re.fullmatch(f"{STORY}(</s>)+", streamed)
        for answer, (_, place) in zip(answers, REFUSED, strict=True):
            assert answer.result().status_code == 400
            assert place in answer.result().json()["error"]["message"]

        loose = post_chat(server, "Hi", max_tokens=5, **forced({"type": "string", "pattern": "^.{0,1900}$"}))
        assert loose.status_code == 200
        assert re.search(r"tool 'f' at #/properties/a/pattern: .* not enforced", server.log)
        jsonschema.validate(json.loads(reply_to(server, model.cue("wrong"), **formatted(SCHEMA))), SCHEMA)
        assert len(server.workers()) == 1

        children = [child.pid for child in psutil.Process(server.process.pid).children()]
        assert len(children) >= 2
        server.process.kill()
        wait_until(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("speculation", ["draft model", "prompt lookup"])
def test_speculation_keeps_to_the_grammar(model, speculation, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    options = """plugin_config: '{"prompt_lookup": true}'"""
    if speculation == "draft model":
        shutil.copytree(playback.build({"story": WRONG, "wrong": STORY}, "devstral").folder, folder / "draft")
        options = 'draft_models_path: "./draft"'
    (folder / "graph.pbtxt").write_text(
        'node { calculator: "HttpLLMCalculator" node_options { [type.googleapis.com/mediapipe.LLMCalculatorOptions]'
        f'{{ models_path: "./" {options} }} }} }}'
    )
    with serve_model(folder) as server:
        for temperature in (0, 1):
            reply = reply_to(server, f"{WRONG} {model.cue('wrong')}", temperature=temperature, **formatted(SCHEMA))
            jsonschema.validate(json.loads(reply), SCHEMA)
