"""A real server process on a free loopback port."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from scripts.support.command import ScriptError
from scripts.support.processes import clean_environment, free_port, wait_until
from scripts.support.tested_models import COMMAND

if TYPE_CHECKING:
    from openai import OpenAI

MODEL = "model"  # the name that `serve_model` serves a folder under
READY = "/v2/health/ready"


class Server:
    def __init__(self, port: int, process: subprocess.Popen[bytes], log_path: Path) -> None:
        self.port, self.process, self._log_path = port, process, log_path
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=300)

    @cached_property
    def openai(self) -> "OpenAI":
        from openai import OpenAI  # not above: it cannot be imported beside our lowest dependencies

        return OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=300)

    @property
    def log(self) -> str:
        return self._log_path.read_text(encoding="utf-8", errors="replace")

    def answers(self, path: str = READY) -> bool:
        try:
            return self.http.get(path).is_success
        except httpx.TransportError:
            return False

    def workers(self, model: str = MODEL) -> list[int]:
        """Every worker process id that the log has named for `model`, oldest first."""
        return [int(pid) for pid in re.findall(rf"Loading {re.escape(model)} in process (\d+)", self.log)]

    def metric(self, name: str, /, **labels: str) -> float:
        """The sum of the samples of `name` that have `labels`. Needs --metrics_enable."""
        samples = (s for f in text_string_to_metric_families(self.http.get("/metrics").text) for s in f.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@contextmanager
def serve(
    *flags: object,
    ready: str = READY,
    seconds: float = 600,
    pause: float = 0.05,
    env: Mapping[str, str] | None = None,
    command: Sequence[str | Path] = COMMAND,
    port_flag: str = "--rest_port",
) -> Iterator[Server]:
    """Run `command` with `flags` until the block ends. The block starts once `ready` answers, within `seconds`."""
    port = free_port()
    with tempfile.TemporaryDirectory() as scratch:
        log_path = Path(scratch, "server.log")
        with log_path.open("wb") as log:
            argv = [*command, port_flag, str(port), *map(str, flags)]
            try:
                process = subprocess.Popen(argv, stdout=log, stderr=log, env=env or clean_environment())
            except OSError as error:
                raise ScriptError(f"Cannot start {command[0]}: {error.strerror}") from error
        server = Server(port, process, log_path)
        try:
            wait_until(lambda: process.poll() is not None or server.answers(ready), seconds, pause)
            if process.poll() is not None:
                raise ScriptError(f"The server stopped as it started:\n{server.log[-8000:]}")
            yield server
        finally:
            server.http.close()
            process.kill()  # its workers die with it
            process.wait()


def serve_model(folder: Path, *flags: object, **options: Any) -> AbstractContextManager[Server]:
    return serve("--model_path", folder, "--model_name", MODEL, *flags, **options)
