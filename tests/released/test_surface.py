"""What version 0.1.0 (commit cdae33d) made public. Anything may be added to it, and nothing taken away.

surface.json was recorded from that release, and its command wrote repository/. Do not edit them to make a test pass.
"""

import json
import re
import subprocess
from contextlib import suppress
from pkgutil import resolve_name

import pytest

from io_processing import OutputFormat, OutputParser, Reasoning, TagError, Tool, Vocabulary
from scripts.support import playback
from scripts.support.checkout import ROOT
from scripts.support.launcher import serve_model
from scripts.support.processes import clean_environment, wait_until
from scripts.support.tested_models import COMMAND
from tests.released import observe
from tests.support.chat import post_chat

RELEASED = json.loads((observe.FOLDER / "surface.json").read_text(encoding="utf-8"))


def run(*flags, cwd):
    env = clean_environment() | {"PYTHONPATH": str(ROOT)}  # this checkout, whichever one is installed
    return subprocess.run([*COMMAND, *flags], capture_output=True, text=True, cwd=cwd, env=env)


def test_every_flag_takes_what_it_took(tmp_path):
    """A flag may be repeated, and each of its values is checked."""
    line = [f"{flag}={value}" if value else flag for flag, values in RELEASED["flags"].items() for value in values]
    result = run("--version", *line, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_every_mode_is_offered(tmp_path):
    offered = re.findall(r"(?:^  |, )(--?\w+)", run("-h", cwd=tmp_path).stdout, re.MULTILINE)
    assert set(RELEASED["modes"]) <= set(offered)


@pytest.mark.parametrize("role", ["tool_parser", "reasoning_parser"])
def test_every_parser_name_is_known(role):
    for name in RELEASED[role]:
        with suppress(TagError):  # an unknown name is a plain ValueError
            OutputFormat(Vocabulary.of_bytes([]), **{"tool_parser": None, "reasoning_parser": None, role: name})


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
    assert [route for route in RELEASED["routes"] if not exists(*route.split())] == []


def test_every_request_field_is_described(server):
    now = observe.request_fields(server.http.get("/openapi.json").json())
    lost = [f"{route} {it}" for route, fields in RELEASED["fields"].items() for it in fields if it not in now[route]]
    assert lost == []


def test_every_metric_keeps_its_type_and_labels(server):
    assert set(RELEASED["metrics"]) <= set(observe.metrics(server.http.get("/metrics").text))


@pytest.mark.parametrize(("name", "released"), RELEASED["library"].items())
def test_the_library_takes_every_call_that_it_took(name, released):
    now = observe.library()[name]
    if released is not None:
        positional = [it for it in released if not it.startswith("*")]
        assert [_name(it) for it in now[: len(positional)]] == [_name(it) for it in positional]
        assert all(it in now for it in released if "=" in it), "a default has changed"
        assert {_name(it) for it in released} <= {_name(it) for it in now}
        assert all(it in released for it in now if "=" not in it), "a parameter has become required"


def _name(parameter):
    return parameter.partition("=")[0]


@pytest.mark.parametrize("name", RELEASED["imports"])
def test_the_documented_imports_work(name):
    assert resolve_name(name)


def test_a_package_written_from_the_released_docs_adds_its_formats(tmp_path, monkeypatch):
    (tmp_path / "released_formats.py").write_text(RELEASED["plugin"]["source"])
    (metadata := tmp_path / "released_formats-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: released-formats\nVersion: 1.0\n")
    points = [f"[{group}]\nacme = released_formats:{name}\n" for group, name in RELEASED["plugin"]["groups"].items()]
    (metadata / "entry_points.txt").write_text("".join(points))
    monkeypatch.syspath_prepend(tmp_path)

    vocabulary = Vocabulary.of_bytes(["<calls>"])
    parser = OutputParser(OutputFormat(vocabulary, "acme", "acme"), [], [Tool("f")])
    reply = '<ponder>?</ponder><calls>[{"name": "f", "arguments": {}}]</calls>'
    thought, call = parser.feed(vocabulary.encode(reply)) + parser.finish(cut=False)
    assert (thought, call.name, call.arguments) == (Reasoning("?"), "f", "{}")


def test_stored_files_open_with_the_same_settings(tmp_path):
    assert _only(observe.stored_settings(tmp_path), RELEASED["settings"]) == RELEASED["settings"]


def _only(now, released):
    """`now` without the keys that have been added since."""
    if isinstance(now, dict) and isinstance(released, dict):
        return {key: _only(now[key], released[key]) for key in released if key in now}
    return now
