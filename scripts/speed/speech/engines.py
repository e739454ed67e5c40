"""The three engines, each loaded once and behind the same call: a wav file in, its text out."""

import json
import pickle
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy
import psutil

from scripts.speed import kernels
from scripts.support.command import ScriptError
from scripts.support.launcher import MODEL, Server, serve, serve_model
from scripts.support.speech import wav

Transcribe = Callable[[bytes], str]

# All engines decode greedily on every core, are told the language, and prompt no window with the last.
_CORES = psutil.cpu_count(logical=False)
WHISPER_CPP_FLAGS = f"--threads {_CORES} --best-of 1 --max-context 0"
FASTER_WHISPER_OPTIONS = {
    "device": "cpu",
    "compute_type": "int8",
    "cpu_threads": _CORES,
    "language": "en",
    "beam_size": 1,
    "best_of": 1,
    "condition_on_previous_text": False,
}


@contextmanager
def ovms_py(folder: Path, *flags: str) -> Iterator[Transcribe]:
    with serve_model(folder, *flags) as server:
        yield partial(post, server)


@contextmanager
def whisper_cpp(program: Path, more_flags: str, cap: str | None) -> Iterator[Transcribe]:
    flags = ["--host", "127.0.0.1", *shlex.split(f"{WHISPER_CPP_FLAGS} {more_flags}")]
    with serve(*flags, command=[program], port_flag="--port", ready="/health") as server:
        transcribe = partial(post, server, route="/inference")
        if cap:
            transcribe(wav(numpy.zeros(0x4000, numpy.float32)))  # it logs its features at each request
            kernels.check_peer(kernels.ggml_features(program, server.log), cap, program.stem)
        yield transcribe


@contextmanager
def faster_whisper(python: Path, more_options: Mapping[str, object], model: str) -> Iterator[Transcribe]:
    options = json.dumps({**FASTER_WHISPER_OPTIONS, **more_options})
    command = [str(python), "-I", str(Path(__file__).with_name("faster_whisper_peer.py")), model, options]
    try:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    except OSError as error:
        raise ScriptError(f"Cannot start {python}: {error.strerror}") from error

    def transcribe(file: bytes) -> str:
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):  # it has stopped, which shows below
            pickle.dump(file, process.stdin)
            process.stdin.flush()
        if not (line := process.stdout.readline()):
            raise ScriptError("faster-whisper stopped: see its message above.")
        return str(json.loads(line))

    try:
        yield transcribe
    finally:
        process.kill()
        process.wait()


def post(server: Server, file: bytes, route: str = "/v1/audio/transcriptions", model: str = MODEL) -> str:
    fields = {"model": model, "language": "en"}
    response = server.http.post(route, data=fields, files={"file": ("clip.wav", file)}, timeout=None)
    if response.is_error or "text" not in response.json():
        raise ScriptError(f"{server.url}{route} answered {response.status_code}: {response.text}")
    return str(response.json()["text"])
