"""A small model hub on loopback, which can refuse or stall a download, and the command that pulls from it."""

import hashlib
import json
import ssl
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from scripts.support.processes import clean_environment
from scripts.support.tested_models import COMMAND

# Enough of a ready repository for a pull, which never opens the weights.
READY = {
    "config.json": b'{"architectures": ["LlamaForCausalLM"]}',
    "openvino_model.xml": b"<net/>",
    "openvino_model.bin": b"weights" * 10_000,
    "openvino_tokenizer.xml": b"<net/>",
    "openvino_tokenizer.bin": b"vocabulary",
}


class Hub(ThreadingHTTPServer):
    def __init__(self, scratch: Path, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.models: dict[str, dict[str, bytes]] = {}  # name -> {file name -> bytes}
        self.gated: dict[str, str] = {}  # name -> the token that opens it
        # A file name, or "" for the listing -> the status, body and headers with which its next requests are answered.
        self.answers: dict[str, list[tuple[int, bytes, dict[str, str]]]] = {}
        self.claimed_sizes: dict[str, int] = {}  # file name -> the size that the listing gives
        self.downloads: list[str] = []  # file names, in order
        self.requests = 0
        self.starts: dict[str, int] = {}  # file name -> the byte at which its last download began
        self.history: dict[str, dict[str, bytes]] = {}  # commit or tag -> the files of an earlier revision
        self.takes_ranges = self.lists_sizes = True
        self.drop_at: str | None = None  # the file whose next download breaks off half way
        self.stall_at: str | None = None  # the file whose download stops half way
        self.stalled, self.go_on = threading.Event(), threading.Event()
        inherited = {key: value for key, value in clean_environment().items() if not key.startswith("HF_")}
        endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.env = inherited | {"HF_ENDPOINT": endpoint, "HF_HOME": str(scratch), "no_proxy": "127.0.0.1"}

    def revision(self, name: str) -> str:
        return _commit(self.models[name])

    def tag(self, name: str, tag: str) -> str:
        """Keeps the model as it is now, under the tag and under its commit, which this gives."""
        self.history[tag] = self.history[self.revision(name)] = dict(self.models[name])
        return self.revision(name)

    def start_pull(
        self, name: str, repository: Path, *flags: str, command: Sequence[str] = COMMAND, **options: Any
    ) -> subprocess.Popen[str]:
        argv: list[str | Path] = [
            *command,
            "--pull",
            "--source_model",
            name,
            "--model_repository_path",
            repository,
            *flags,
        ]
        return subprocess.Popen(
            argv, text=True, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
        )

    def pull(self, *arguments: Any, **options: Any) -> subprocess.CompletedProcess[str]:
        process = self.start_pull(*arguments, **options)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@contextmanager
def running_hub(scratch: Path, tls: ssl.SSLContext | None = None) -> Iterator[Hub]:
    with Hub(scratch, tls) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.go_on.set()
            hub.shutdown()


def files_of(folder: Path) -> dict[str, bytes]:
    """Without what the engine derives into hidden folders."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {name: (folder / name).read_bytes() for name in names if not name.startswith(".")}


def into_cache(cache: Path, name: str, files: dict[str, bytes], branch: str = "main", *, links: bool = True) -> Path:
    """Stores a revision as huggingface_hub does, and gives its snapshot. On Windows that seldom may make links."""
    entry = cache / f"models--{name.replace('/', '--')}"
    snapshot = entry / "snapshots" / _commit(files)
    for folder in (snapshot, entry / "blobs", entry / "refs"):
        folder.mkdir(parents=True, exist_ok=True)
    (entry / "refs" / branch).write_text(snapshot.name)
    for file, content in files.items():
        (snapshot / file).unlink(missing_ok=True)
        if links and sys.platform != "win32":
            blob = hashlib.sha256(content).hexdigest()
            (entry / "blobs" / blob).write_bytes(content)
            (snapshot / file).symlink_to(f"../../blobs/{blob}")
        else:
            (snapshot / file).write_bytes(content)
    return snapshot


def _commit(files: dict[str, bytes]) -> str:
    return hashlib.sha1(repr([(key, hash(data)) for key, data in files.items()]).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        hub = self.server
        hub.requests += 1
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")[1:]
        name, _, rest = path.replace("/revision/", "/resolve/").partition("/resolve/")
        revision, _, file = rest.partition("/")
        if hub.answers.get(file):
            return self._send(*hub.answers[file].pop(0))
        if (files := hub.models.get(name)) is None:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if revision not in ("", "main", hub.revision(name)) and (files := hub.history.get(revision)) is None:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if not file:
            siblings = [self._listed(key, data) for key, data in files.items()]
            return self._send(200, json.dumps({"id": name, "sha": _commit(files), "siblings": siblings}).encode(), {})
        if name in hub.gated and self.headers["Authorization"] != f"Bearer {hub.gated[name]}":
            return self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        body, headers = files[file], {"X-Repo-Commit": _commit(files), "ETag": f'"{hash(files[file]):x}"'}
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        if not (first and hub.takes_ranges):
            hub.starts[file] = 0
            return self._send(200, body, headers, file)
        hub.starts[file], part = int(first), body[int(first) : int(last or len(body)) + 1]
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(body)}"
        return self._send(206, part, headers, None if last else file)  # a look at the start is no download

    do_HEAD = do_GET

    def _listed(self, file: str, data: bytes) -> dict[str, Any]:
        if not self.server.lists_sizes:
            return {"rfilename": file}
        size = self.server.claimed_sizes.get(file, len(data))
        large = {"lfs": {"size": size, "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 134}}
        return {"rfilename": file, "size": size} | (large if file.endswith((".bin", ".safetensors", ".gguf")) else {})

    def _send(self, status: int, body: bytes, headers: dict[str, str], file: str | None = None) -> None:
        hub = self.server
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if file:
            hub.downloads.append(file)
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2])
            if file and file == hub.drop_at:
                hub.drop_at = None
                return
            if file and file == hub.stall_at:
                hub.stalled.set()
                hub.go_on.wait()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, format: str, *arguments: Any) -> None:
        pass
