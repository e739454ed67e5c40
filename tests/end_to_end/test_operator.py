"""What an operator sees of a running server, and does to it."""

import re
import shutil
import socket
import ssl
import subprocess
import sys

import httpx
import psutil
import pytest

from ovms_py.cli import flags, modes
from ovms_py.errors import SetupError
from scripts.support import playback
from scripts.support.launcher import serve
from scripts.support.processes import clean_environment, is_running, wait_until
from scripts.support.tested_models import COMMAND
from tests.support.chat import ENDLESS, post_chat, reply_to, stream_chat

pytestmark = pytest.mark.slow

KEY, SECRET = "k3y-of-the-operator", "Confidential"


@pytest.fixture(scope="module")
def model():
    return playback.build({"greeting": "Hello."})


@pytest.fixture(scope="module")
def root(tmp_path_factory, model):
    root = tmp_path_factory.mktemp("operator")
    for name in ("one", "two"):
        shutil.copytree(model.folder, root / name)
    for line in ("--add_to_config --model_name one gpt-4o", "--add_to_config --model_name two"):
        command(*line.split(), "--config_path", root)
    command("--configure", "--model_path", root / "two", "--max_context", 500, "--tool_parser", "none")
    (root / "key").write_text(KEY)
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve("--config_path", root, "--max_loaded_models", 1, "--api_key_file", root / "key") as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def command(*words):
    modes.run(flags.parse(list(map(str, words))))


def loaded(server):
    config = server.http.get("/v1/config").json()
    assert {it["model_version_status"][0]["state"] for it in config.values()} == {"AVAILABLE"}
    return [name for name, it in config.items() if it["model_version_status"][0]["loaded"]]


def test_models_are_shown_swapped_and_unloaded(server, root, model, capsys):
    def tell(*words):
        capsys.readouterr()
        command(*words, "--rest_port", server.port, "--api_key_file", root / "key")
        return capsys.readouterr().out

    assert reply_to(server, model.cue("greeting"), model="two") == "Hello."
    assert [it["context_length"] for it in server.http.get("/v1/status").json()["models"]] == [500]
    assert loaded(server) == ["two"]

    with stream_chat(server, "Hi", model="gpt-4o", **ENDLESS) as events:
        assert next(events)["model"] == "gpt-4o"
        assert reply_to(server, model.cue("greeting"), model="one") == "Hello."
        assert not is_running(server.workers("two")[-1])
        assert (loaded(server), server.workers("gpt-4o")) == (["one", "gpt-4o"], [])
        worker = server.workers("one")[-1]
        assert re.search(rf"one, gpt-4o +ready +CPU +{worker} +0\.\d\d GB +\d+ +1 +0 +never", tell("--status"))
        assert sys.platform != "linux" or psutil.Process(worker).name() == "ovms-py: one"
        assert "when its requests have ended" in tell("--unload", "--model_name", "gpt-4o")
        assert next(events)["choices"]
    wait_until(lambda: not is_running(worker))
    assert tell("--status") == "No model is loaded.\n"
    wait_until(lambda: re.search(r"200 .* model=gpt-4o .* reason=client_left", server.log))

    with pytest.raises(SetupError, match="does not exist"):
        tell("--unload", "--model_name", "three")
    assert server.http.post("/v1/unload", json={"model": "one"}, headers={"Authorization": ""}).status_code == 401


def test_each_request_gets_one_line_without_its_text_or_key(server, model):
    def line_of(response):
        lines = wait_until(lambda: re.findall(r"^.* (?:INFO|WARNING) +(\S+ (?:[A-Z]+|\*) /.*)$", fresh(), re.M))
        seen.append(len(server.log))
        assert len(lines) == 1 and f" {response.status_code} " in lines[0]
        return re.sub(r"\d+\.\d+(?=/?s)", "T", lines[0])

    def fresh():
        return server.log[seen[-1] :]

    server.http.get("/health")  # an earlier request's line follows its reply, and is written by now
    seen = [len(server.log)]
    assert server.http.head("/health").status_code == server.http.get("/v2/health/live").status_code == 200
    server.http.get("/metrics")
    for _ in range(2):
        response = post_chat(server, f"{SECRET} " * 99, model="one", max_tokens=1000, **ENDLESS)
        line, usage = line_of(response), response.json()["usage"]
    assert line == (
        f"127.0.0.1 POST /v1/chat/completions 200 Ts model=one prompt={usage['prompt_tokens']} "
        f"cached={usage['prompt_tokens_details']['cached_tokens']} generated=1000 first_token=Ts speed=T/s"
    )
    forged = f"{SECRET}\n2026-01-01 00:00:00 ERROR   forged"
    too_long = [{"role": "user", "content": f"{SECRET} " * 140_000}]
    refusals = {
        "model=one reason=context_length_exceeded field=messages": {"messages": too_long},
        "reason=bad_request field=messages[0]": {"messages": [{"role": forged, "content": ""}]},
        "model=claude-haiku reason=model_not_found field=model": {"model": "claude-haiku"},
        "model=* reason=model_not_found field=model": {"model": forged},
        " model=* reason=model_not_found field=model": {"model": KEY},
    }
    for ending, fields in refusals.items():
        assert line_of(post_chat(server, SECRET, **{"model": "one"} | fields)).endswith(ending)
    stranger = {"Authorization": f"Bearer {SECRET}", "X-Forwarded-For": f"{SECRET} GET / 200"}
    response = server.http.request(SECRET, f"/v1/v1/models/{SECRET}%0A?key={KEY}", headers=stranger)
    assert line_of(response) == "* * /v1/v1/models/* 401 Ts reason=invalid_api_key"
    assert line_of(server.http.get(f"/v3/models/{SECRET}")).startswith("127.0.0.1 GET /v3/models/* 404")
    assert not re.search(f"{SECRET}|{KEY}", server.log, re.IGNORECASE)


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match=rf"No ovms-py answers at http://127.0.0.1:{silent.getsockname()[1]}"):
            command("--status", "--rest_port", silent.getsockname()[1])


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make certificates")
    folder = tmp_path_factory.mktemp("tls")
    line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=a"
    line += " -addext subjectAltName=IP:127.0.0.1"
    for name, secrecy in (("own", "-nodes"), ("other", "-nodes"), ("locked", "-passout pass:word")):
        words = f"{line} {secrecy} -out {name}.crt -keyout {name}.key".split()
        subprocess.run(words, cwd=folder, check=True, capture_output=True)
    return folder


def test_https_is_served_and_the_commands_trust_only_its_certificate(model, pem, capsys):
    words = ["--model_path", model.folder, "--model_name", "a", "b", "--load_on_demand", "--rest_port", "0"]
    words += ["--tls_certificate", pem / "own.crt", "--tls_key", pem / "own.key"]
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, text=True, env=clean_environment()) as process:
        try:
            url, port = re.search(r"(https://127.0.0.1:(\d+))/v1", next(filter(str.strip, process.stdout))).groups()
            trust = ssl.create_default_context(cafile=pem / "own.crt")
            listed = httpx.get(f"{url}/v1/models", verify=trust, trust_env=False, timeout=300).json()["data"]
            assert [it["id"] for it in listed] == ["a", "b"]
            command("--status", "--rest_port", port, "--tls_certificate", pem / "own.crt")
            assert capsys.readouterr().out == "No model is loaded.\n"
            with pytest.raises(SetupError, match="certificate verify failed"):
                command("--status", "--rest_port", port, "--tls_certificate", pem / "other.crt")
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("certificate", "key", "said"),
    [
        ("own.crt", "other.key", "is not that of the certificate"),
        ("locked.crt", "locked.key", "is encrypted"),
        ("own.key", "own.crt", "both in PEM format"),
        ("own.crt", "absent.key", "Cannot read .*absent.key"),
    ],
)
def test_a_certificate_that_cannot_be_used_is_refused_at_the_start(model, pem, certificate, key, said):
    files = ("--tls_certificate", pem / certificate, "--tls_key", pem / key)
    with pytest.raises(SetupError, match=said):
        command("--model_path", model.folder, "--rest_port", 0, *files)
