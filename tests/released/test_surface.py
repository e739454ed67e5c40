"""The flags, routes, fields and metrics that the user docs of release 57a468e show. None may be taken away.

surface.json holds only what those docs name. Do not edit it to make a test pass.
"""

import json
import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from io_processing import OutputFormat, TagError, Vocabulary
from scripts.support import playback
from scripts.support.checkout import ROOT
from scripts.support.launcher import serve_model
from scripts.support.processes import clean_environment, wait_until
from scripts.support.tested_models import COMMAND
from tests.support.chat import post_chat

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text(encoding="utf-8"))


def run(*flags, cwd):
    env = clean_environment() | {"PYTHONPATH": str(ROOT)}  # this checkout, whichever one is installed
    return subprocess.run([*COMMAND, *flags], capture_output=True, text=True, cwd=cwd, env=env)


def test_every_flag_takes_what_it_took(tmp_path):
    """A flag may be repeated, and each of its values is checked."""
    flags = RELEASED["flags"] | dict.fromkeys(RELEASED["switches"], ("", "true", "false"))
    flags |= dict.fromkeys(RELEASED["ignored_flags"], ("", "1"))
    line = [f"{flag}={value}" if value else flag for flag, values in flags.items() for value in values]
    result = run("--version", *line, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_every_mode_is_offered(tmp_path):
    offered = re.findall(r"(?:^  |, )(--?\w+)", run("--help", cwd=tmp_path).stdout, re.MULTILINE)
    assert set(RELEASED["modes"]) <= set(offered)


@pytest.mark.parametrize("role", ["tool_parser", "reasoning_parser"])
def test_every_parser_name_is_known(role):
    def is_known(name):
        try:
            OutputFormat(Vocabulary.of_bytes([]), **{"tool_parser": None, "reasoning_parser": None, role: name})
        except ValueError as error:
            return isinstance(error, TagError)  # the name is known, and this vocabulary lacks its tokens
        return True

    assert not is_known("unknown")
    assert [name for name in RELEASED[role] if not is_known(name)] == []


@pytest.fixture(scope="module")
def server():
    model = playback.build({"answer": "Noon."})
    with serve_model(model.folder, "--metrics_enable") as server:
        post_chat(server, model.cue("answer")).raise_for_status()
        wait_until(lambda: server.metric("ovms_current_graphs") == 0)
        yield server


def test_every_route_answers(server):
    """A route can itself answer 404. Only a path that exists refuses an unknown method with 405."""

    def exists(method, path):
        statuses = [server.http.request(verb, re.sub("{.*?}", "x", path)).status_code for verb in ("PATCH", method)]
        return statuses[0] == 405 != statuses[1]

    assert not exists("GET", "/v3/nothing") and not exists("DELETE", "/health")
    prefixed = [
        it.replace(" ", f" {prefix}/") for it in RELEASED["model_routes"] for prefix in ("/v1", "/v3", "/v3/v1")
    ]
    assert [route for route in RELEASED["routes"] + prefixed if not exists(*route.split())] == []


def test_every_request_field_is_described(server):
    now = _request_fields(server.http.get("/openapi.json").json())
    protocols = [f"POST /v1/{route}" for route in ("chat/completions", "completions", "responses", "messages")]
    released = [*RELEASED["fields"].items(), *((route, RELEASED["shared_fields"]) for route in protocols)]
    assert [f"{route} {it}" for route, fields in released for it in fields if it not in now[route]] == []


def test_every_metric_keeps_its_labels(server):
    text = server.http.get("/metrics").text
    now = {name: set() for name in re.findall(r"^# TYPE (\w+)", text, re.MULTILINE)}  # some have no sample yet
    now |= {it.name: set(it.labels) for family in text_string_to_metric_families(text) for it in family.samples}
    assert [name for name, labels in RELEASED["metrics"].items() if name not in now or set(labels) - now[name]] == []


def _request_fields(openapi):
    """For each route, the paths of its body's fields and the words that they take, such as `messages[].role=user`."""

    def walk(schema, path, within=()):
        if (reference := schema.get("$ref")) and reference not in within:
            yield from walk(openapi["components"]["schemas"][reference.split("/")[-1]], path, (*within, reference))
        for branch in (branch for key in ("anyOf", "oneOf", "allOf") for branch in schema.get(key, ())):
            yield from walk(branch, path, within)
        for name, field in schema.get("properties", {}).items():
            yield (inner := f"{path}.{name}".lstrip("."))
            yield from walk(field, inner, within)
        if "items" in schema:
            yield from walk(schema["items"], f"{path}[]", within)
        yield from (f"{path}={word}" for word in schema.get("enum", [schema["const"]] if "const" in schema else []))

    return {
        f"{method.upper()} {path}": sorted(
            {field for content in operation["requestBody"]["content"].values() for field in walk(content["schema"], "")}
        )
        for path, operations in openapi["paths"].items()
        for method, operation in operations.items()
        if "requestBody" in operation
    }
