"""The servers under test, each a child process on a free loopback port."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from scripts.checkout import ROOT
from scripts.measure import MeasureError

MODEL_NAME = "model"
REPOSITORY = ROOT / "models"
TESTED: dict[str, str] = tomllib.loads((REPOSITORY / "tested.toml").read_text(encoding="utf-8"))
_OVMS_PY = [sys.executable, "-m", "ovms_py"]


@dataclass(frozen=True)
class Server:
    url: str  # the base of its OpenAI routes
    pid: int


def model_folder(model: str) -> Path:
    """`model` is a path, a role in models/tested.toml, or a Hugging Face repository, which is pulled once."""
    if Path(model).exists():
        return Path(model).resolve()
    name = TESTED.get(model, model)
    if not (REPOSITORY / name / "openvino_model.xml").exists():
        pull = ["--pull", "--source_model", name, "--model_repository_path", str(REPOSITORY)]
        if subprocess.run([*_OVMS_PY, *pull]).returncode:
            raise MeasureError(f"{model} is no folder here, and could not be pulled.")
    return REPOSITORY / name


@contextmanager
def ovms_py(folder: Path, flags: Sequence[str] = ()) -> Iterator[Server]:
    command = [*_OVMS_PY, "--model_path", str(folder), "--model_name", MODEL_NAME, *flags, "--rest_port"]
    with _serve(command, ready="/v2/health/ready") as server:
        yield server


@contextmanager
def llama_server(program: Path, gguf: Path, flags: Sequence[str]) -> Iterator[Server]:
    command = [str(program), "--model", str(gguf), "--host", "127.0.0.1", *flags, "--port"]
    with _serve(command, ready="/health") as server:
        yield server


@contextmanager
def _serve(command_up_to_port: Sequence[str], ready: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    origin = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        try:
            no_key = os.environ | {"API_KEY": ""}
            process = subprocess.Popen([*command_up_to_port, str(port)], stdout=log, stderr=log, env=no_key)
        except OSError as error:
            raise MeasureError(f"Cannot start {command_up_to_port[0]}: {error.strerror}") from error
        try:
            while not _answers(origin + ready):
                if process.poll() is not None:
                    log.seek(0)
                    last_words = log.read()[-2000:].decode(errors="replace")
                    raise MeasureError(f"The server stopped as it started:\n{last_words}")
                time.sleep(0.5)
            yield Server(f"{origin}/v1", process.pid)
        finally:
            for member in process_tree(process.pid):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def process_tree(pid: int) -> list[psutil.Process]:
    try:
        return [root := psutil.Process(pid), *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
