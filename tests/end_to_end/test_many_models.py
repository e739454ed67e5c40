"""A config.json that changes while the server runs."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts.support import playback
from scripts.support.launcher import serve
from scripts.support.processes import is_running, wait_until
from tests.support.chat import ENDLESS, post_chat, reply_to, stream_chat

pytestmark = pytest.mark.slow

GRAPH = """node {{ calculator: "HttpLLMCalculator"
  node_options {{ [type.googleapis.com/mediapipe.LLMCalculatorOptions] {{ models_path: "./" {} }} }} }}"""


class Repository:
    def __init__(self, root):
        self.root, self.config = root, root / "config.json"
        model = playback.build({"greeting": "Hello."})
        self.cue = model.cue("greeting")
        for name in ("acme/one", "acme/two"):
            shutil.copytree(model.folder, root / name)
            self.configure(name, "")

    def configure(self, name, options):
        self._replace(self.root / name / "graph.pbtxt", GRAPH.format(options))

    def list(self, *names):
        entries = [{"config": {"name": name, "base_path": name}} for name in names]
        self._replace(self.config, json.dumps({"model_config_list": entries}))

    def _replace(self, path, text):
        (self.root / "draft").write_text(text)
        (self.root / "draft").replace(path)


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


def states(response):
    return {name: status["model_version_status"][0]["state"] for name, status in response.json().items()}


def test_reloads_under_load_fail_no_request(repository):
    repository.list("acme/one")
    done = threading.Event()

    def keep_asking():
        replies = set()
        while not done.wait(0.02):
            replies.add(reply_to(server, repository.cue, model="acme/one"))
        return replies

    with serve("--config_path", repository.config) as server, ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking) for _ in range(3)]
        try:
            repository.list("acme/one", "acme/two", "absent")
            wait_until(lambda: server.answers("/v2/models/acme/two/ready"))
            assert not server.answers("/v2/models/absent/ready")

            repository.configure("acme/one", "max_tokens_limit: 7")
            wait_until(lambda: not is_running(server.workers("acme/one")[0]))
            limited = post_chat(server, repository.cue, model="acme/one", max_tokens=8, **ENDLESS)
            assert limited.json()["usage"]["completion_tokens"] == 7

            repository.configure("acme/one", 'device: "GPU.7"')
            status = server.http.post("/v1/config/reload").json()["acme/one"]["model_version_status"][0]
            assert (status["state"], "GPU.7" in status["status"]["error_message"]) == ("AVAILABLE", True)

            repository.config.write_text('{"model_config_list": [')
            refusal = server.http.post("/v1/config/reload")
            assert (refusal.status_code, "config.json" in refusal.text) == (412, True)
            assert states(server.http.get("/v1/config"))["acme/two"] == "AVAILABLE"
            assert server.answers("/v2/health/ready")
        finally:
            done.set()
        assert [client.result() for client in clients] == [{"Hello."}] * 3


def test_one_model_going_down_or_away_leaves_the_other_serving(repository):
    repository.list("acme/one", "acme/two")
    with serve("--config_path", repository.config, "--file_system_poll_wait_seconds", 0) as server:
        assert server.http.get("/v2").json()["name"] == "ovms-py"
        os.kill(server.workers("acme/one")[0], signal.SIGKILL)
        wait_until(lambda: not server.answers("/v2/models/acme/one/ready"))
        assert reply_to(server, repository.cue, model="acme/two") == "Hello."

        with stream_chat(server, repository.cue, model="acme/two", max_tokens=2000, **ENDLESS) as events:
            repository.list("acme/one")
            assert list(states(server.http.post("/v1/config/reload"))) == ["acme/one"]
            assert post_chat(server, repository.cue, model="acme/two").status_code == 404
            assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
        wait_until(lambda: not is_running(server.workers("acme/two")[0]))


def test_models_load_on_first_request_and_unload_when_idle(repository):
    repository.list("acme/one", "acme/two")
    with serve("--config_path", repository.config, "--load_on_demand", "--idle_unload_seconds", 1) as server:
        assert server.workers("acme/one") == []
        for loads in (1, 2):
            with ThreadPoolExecutor() as pool:
                replies = pool.map(lambda _: reply_to(server, repository.cue, model="acme/one"), range(3))
                assert list(replies) == ["Hello."] * 3
            assert len(server.workers("acme/one")) == loads
            wait_until(lambda: not is_running(server.workers("acme/one")[-1]))
            assert server.answers("/v2/models/acme/one/ready")
        assert server.workers("acme/two") == []


def test_a_model_that_failed_to_load_is_tried_again_unattended(repository):
    repository.list("acme/one")
    weights = repository.root / "acme/one/openvino_model.bin"
    away = weights.rename(repository.root / "away")
    with serve("--config_path", repository.config, ready="/v2/health/live") as server:
        wait_until(lambda: "openvino_model.bin is missing" in server.log)
        assert not server.answers("/v2/health/ready")
        away.rename(weights)
        wait_until(server.answers)
