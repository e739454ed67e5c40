"""Each mode of the real command."""

import json
import shutil
import socket
import subprocess
import sys

import pytest

from scripts.support import playback
from scripts.support.launcher import serve
from scripts.support.mock_hub import files_of, running_hub
from scripts.support.processes import clean_environment, wait_until
from scripts.support.tested_models import COMMAND

CALL = '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "get_time"}}]
ENV = clean_environment()


@pytest.fixture(scope="module")
def model():
    return playback.build({"call": CALL})


@pytest.fixture
def run(tmp_path):
    def run(*flags, status=0, command=COMMAND, **env):
        result = subprocess.run(
            [*command, *map(str, flags)], capture_output=True, text=True, cwd=tmp_path, env=ENV | env
        )
        assert result.returncode == status, result.stderr
        return result

    return run


def called(server, model, name, key="unused"):
    client = server.openai.with_options(api_key=key)
    reply = client.chat.completions.create(model=name, messages=model.messages("call"), tools=TOOLS)
    return [call.function.name for call in reply.choices[0].message.tool_calls or []]


def test_an_ovms_quick_start_line_pulls_and_serves(model, tmp_path):
    (tmp_path / "key").write_text("s3cret\n")
    with running_hub(tmp_path / "hub-home") as hub:
        hub.models["acme/chat"] = files_of(model.folder)
        flags = ["--source_model", "acme/chat", "--model_repository_path", tmp_path, "--task", "text_generation"]
        flags += ["--tool_parser", "hermes3", "--port", 9000, "--rest_workers", 4, "--api_key_file", tmp_path / "key"]
        with serve(*flags, "--log_path", tmp_path / "logs/ovms.log", env=hub.env) as server:
            assert called(server, model, "acme/chat", key="s3cret") == ["get_time"]
            assert server.http.get("/v3/models").status_code == 401
    log = (tmp_path / "logs/ovms.log").read_text()
    assert "Ignoring --port: gRPC is not served" in log and "Ignoring --rest_workers" in log
    assert "s3cret" not in log
    assert "tool_parser" not in (tmp_path / "acme/chat/graph.pbtxt").read_text(), "only --pull and --configure store"


def test_a_repository_is_configured_listed_served_and_edited(run, model, tmp_path):
    repository = tmp_path / "my models"
    shutil.copytree(model.folder, repository / "acme/chat")
    (repository / "resnet/1").mkdir(parents=True)
    home = {"OVMS_MODEL_REPOSITORY_PATH": str(repository)}
    run("--configure", "--model_path", "my models/acme/chat", "--tool_parser", "hermes3")
    assert run("--list_models", **home).stdout == "acme/chat\n"
    run("--add_to_config", "--model_name", "resnet", "--config_path", repository)
    run("--add_to_config", "--model_name", "acme/chat", **home)
    assert "already lists" in run("--add_to_config", "--model_name", "acme/chat", status=1, **home).stderr
    listed = [{"config": {"name": name, "base_path": name}} for name in ("resnet", "acme/chat")]
    assert json.loads((repository / "config.json").read_bytes()) == {"model_config_list": listed}

    with serve("--file_system_poll_wait_seconds", 0.1, env=ENV | home) as server:
        assert called(server, model, "acme/chat") == ["get_time"]
        assert "classic model" in server.log
        run("--remove_from_config", "--model_name", "acme/chat", **home)
        wait_until(lambda: not server.openai.models.list().data)
    assert "It lists: resnet" in run("--remove_from_config", "--model_name", "acme/chat", status=1, **home).stderr


def test_inspecting_uses_the_given_template_and_no_weights(run, model, tmp_path):
    shutil.copytree(model.folder, tmp_path / "chat", ignore=shutil.ignore_patterns("openvino_model.bin"))
    (tmp_path / "own.jinja").write_text("My own template. " + playback.TEMPLATE)
    shown = run("--inspect_model", "--model_path", "chat", "--tool_parser", "hermes", "--chat_template", "own.jinja")
    assert "hermes3" in shown.stdout and "My own template." in shown.stdout
    assert "It would not load here" in shown.stdout


def test_inspecting_prints_the_load_plan_with_its_reasons(run, model):
    inspect = ["--inspect_model", "--model_path", model.folder, "--target_device", "CPU"]
    shown = run(*inspect, "--cache_size", "1", "--enable_prefix_caching", "false").stdout
    assert "tokens, because --cache_size sets it" in shown
    assert "without draft tokens from the request, because they need prefix caching" in shown
    assert "stateful, because --pipeline_type asks for it" in run(*inspect, "--pipeline_type", "LM").stdout


def test_names_that_the_console_cannot_show_are_escaped(run, tmp_path):
    (tmp_path / "models/模型").mkdir(parents=True)
    (tmp_path / "models/模型/graph.pbtxt").touch()
    assert run("--list_models", PYTHONIOENCODING="cp1252").stdout == "\\u6a21\\u578b\n"


def test_devices_are_listed(run):
    assert "CPU" in run("--list_devices").stdout


def test_the_version_is_shown_without_importing_a_heavy_library(run):
    result = run("--version", command=[sys.executable, "-X", "importtime", *COMMAND[1:]])
    assert result.stdout.startswith("ovms-py ") and "openvino-genai 20" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "ovms_py.cli.modes" in imported
    assert not imported & {"openvino", "fastapi", "huggingface_hub", "torch", "numpy"}


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("--rest_port 0", 1, "Say what to serve"),
        ("--model-path .", 2, "Did you mean --model_path?"),
        ("--pull --list_models", 2, "not allowed with"),
        ("--rest_port http", 2, "--rest_port: 'http' is not a whole number"),
        ("--plugin_config {A:1}", 2, "Did the shell remove its quotes?"),
        ("--model_path . --tool_parser hermez3", 1, "Did you mean hermes3?"),
        ("--model_path . --task image_generation", 1, "keep OVMS for it"),
        ("--model_path acme/chat", 1, "use --source_model"),
        ("--model_path .", 1, "holds no model"),
        ("--source_model ../outside", 1, "outside does not exist"),
        ("--config_path c.json --target_device GPU", 1, "--target_device cannot be used with a config.json"),
        ("--config_path c.json", 1, "Cannot read"),
        ('--model_path . --max_prompt_len 1 --plugin_config {"MAX_PROMPT_LEN":2}', 1, "set by both"),
    ],
)
def test_a_mistake_gets_a_line_or_two(run, tmp_path, line, status, said):
    result = run(*line.split(), status=status)
    assert said in result.stderr
    assert len(result.stderr.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_gets_one_line(run, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("--model_path", model.folder, "--rest_port", taken.getsockname()[1], status=1)
    assert "--rest_port" in result.stderr and len(result.stderr.splitlines()) == 1
