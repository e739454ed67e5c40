"""A real server process on a free loopback port."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import httpx
import openai
import psutil

from tests.support.models import COMMAND
from tests.support.processes import clean_environment, free_port, wait_until

MODEL = "model"  # the name that `serve_model` serves a folder under


class Server:
    def __init__(self, port, process, log_path):
        self.port, self.process, self._log_path = port, process, log_path
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=300)

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=300)

    @property
    def log(self):
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def answers(self, path="/v2/health/ready"):
        try:
            return self.http.get(path).is_success
        except httpx.TransportError:
            return False

    def workers(self, model=MODEL):
        """Every worker process id that the log has named for `model`, oldest first."""
        return [int(pid) for pid in re.findall(rf"Loading {re.escape(model)} in process (\d+)", self.log)]

    def metric(self, name, /, **labels):
        """The sum of the samples of `name` that have `labels`. Needs --metrics_enable."""
        from prometheus_client.parser import text_string_to_metric_families

        samples = (s for f in text_string_to_metric_families(self.http.get("/metrics").text) for s in f.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@contextmanager
def serve(*flags, ready="/v2/health/ready", env=None, command=COMMAND):
    """Run the server with `flags` until the block ends, which starts once the path `ready` answers."""
    port = free_port()
    with tempfile.TemporaryDirectory() as scratch:
        log_path = Path(scratch, "server.log")
        with log_path.open("wb") as log:
            argv = [*command, "--rest_port", str(port), *map(str, flags)]
            process = subprocess.Popen(argv, stdout=log, stderr=log, env=env or clean_environment())
        server = Server(port, process, log_path)
        try:
            wait_until(lambda: process.poll() is not None or server.answers(ready), 600)
            assert process.poll() is None, f"the server exited:\n{server.log}"
            yield server
        finally:
            server.http.close()
            process.kill()
            process.wait()


def serve_model(folder, *flags, **options):
    return serve("--model_path", folder, "--model_name", MODEL, *flags, **options)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
