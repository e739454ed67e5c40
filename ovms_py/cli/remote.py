"""A client of a server that is running. Commands find it by the flags that it was started with."""

import json
import re
import ssl
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import httpx

from ovms_py.cli.terminal import printable, table
from ovms_py.errors import SetupError
from ovms_py.memory import GIGABYTE
from ovms_py.model_files.text import read_text
from ovms_py.settings import ServerSettings

_TIMEOUT_SECONDS = 30
_LOOPBACK_SECONDS = 0.5  # to connect. Windows takes two seconds to report that nothing listens there
_STATUS_HEADINGS = ("NAME", "STATE", "DEVICE", "PROCESS", "MEMORY", "CONTEXT", "RUNNING", "WAITING", "UNLOADS")


class NoServer(SetupError):
    """Nothing answers there, or another program does."""


class Refusal(SetupError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(printable(message))
        self.status = status


@dataclass(frozen=True)
class Upload:
    """A body that is a form with a file."""

    fields: Mapping[str, str]
    file: IO[bytes]


class Remote:
    """Its methods raise NoServer or Refusal."""

    def __init__(self, server: ServerSettings) -> None:
        self.url = server.url(server.addresses[0], server.port)
        key = server.api_key and b"Bearer " + server.api_key.encode(errors="surrogateescape")
        self._connect_seconds = _LOOPBACK_SECONDS if "//127.0.0.1:" in self.url else _TIMEOUT_SECONDS
        # No proxy, which is meant for the hub and would see the key.
        self._options: dict[str, Any] = {"trust_env": False, "verify": _tls_context(server)}
        self._options["headers"] = {"Authorization": key} if key else {}

    def loaded(self) -> list[dict[str, Any]]:
        with self._errors():
            return list(self.call("/v1/status")["models"])

    def unload(self, name: str) -> str:
        with self._errors():
            is_loaded = self.call("/v1/unload", {"model": name})["loaded"]
        return f"{name} will be unloaded when its requests have ended" if is_loaded else f"{name} is unloaded"

    def call(self, path: str, body: object = None) -> Any:
        timeout = httpx.Timeout(_TIMEOUT_SECONDS, connect=self._connect_seconds)
        with self._errors(), httpx.Client(timeout=timeout, **self._options) as client:
            response = client.send(self._request(client, path, body))
            self._check(response)
            return response.json()

    async def stream(self, path: str, body: object) -> AsyncIterator[Any]:
        """Lines of JSON."""
        with self._errors():
            async for line in self.lines(path, body):
                yield json.loads(line)

    async def lines(self, path: str, body: object) -> AsyncIterator[bytes]:
        """Not httpx's lines, which also end at U+2028 inside a string."""
        rest = b""
        async for piece in self.pieces(path, body):
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                yield line

    async def pieces(self, path: str, body: object) -> AsyncIterator[bytes]:
        """It is asynchronous because Ctrl-C does not end a blocking read on Windows."""
        with self._errors():
            async with httpx.AsyncClient(
                timeout=httpx.Timeout(None, connect=_TIMEOUT_SECONDS), **self._options
            ) as client:
                response = await client.send(self._request(client, path, body), stream=True)
                if not response.is_success:
                    await response.aread()
                    self._check(response)
                async for piece in response.aiter_bytes():
                    yield piece

    def _request(self, client: httpx.Client | httpx.AsyncClient, path: str, body: object) -> httpx.Request:
        if body is None:
            return client.build_request("GET", self.url + path)
        if isinstance(body, Upload):
            return client.build_request("POST", self.url + path, data=body.fields, files={"file": body.file})
        headers = {"Content-Type": "application/json"}
        return client.build_request("POST", self.url + path, content=json.dumps(body), headers=headers)

    def _check(self, response: httpx.Response) -> None:
        if response.status_code == 401:
            remedy = "Give it in --api_key_file or the variable API_KEY."
            raise Refusal(f"The server at {self.url} needs its API key. {remedy}", 401)
        if not response.is_success:
            try:
                error = response.json()["error"]
                message = error if isinstance(error, str) else str(error["message"])  # Ollama's form, or OpenAI's
            except (ValueError, LookupError, TypeError):
                raise NoServer(f"The server at {self.url} answered {response.status_code}. Is it ovms-py?") from None
            raise Refusal(message, response.status_code)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise NoServer(
                f"No ovms-py answers at {self.url}: {printable(str(error) or type(error).__name__).rstrip('.')}.\n"
                "Give the --rest_port, --rest_bind_address and --tls_certificate that it was started with."
            ) from None


def status_table(loaded: Iterable[dict[str, Any]]) -> str:
    rows = list(map(_row, loaded))
    return table([_STATUS_HEADINGS, *rows]) if rows else "No model is loaded."


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    cells = (
        ", ".join([model["name"], *model["aliases"]]),
        model["state"],
        model["device"] or "-",
        model["process"] or "-",
        f"{model['memory_bytes'] / GIGABYTE:.2f} GB" if model["memory_bytes"] else "-",
        model["context_length"] or "-",
        model["running"],
        model["waiting"],
        "never" if model["unloads_at"] is None else f"in {max(0, model['unloads_at'] - time.time()):.0f} s",
    )
    return tuple(map(str, cells))


def _tls_context(server: ServerSettings) -> ssl.SSLContext:
    """Trusts only the server's own certificate, under any host name, and even if it is self-signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if server.tls_certificate:
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(cadata=_first_certificate(server.tls_certificate))
    return context


def _first_certificate(path: Path) -> str:
    """Not those of its issuers, which vouch for other servers too."""
    if found := re.search(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", read_text(path), re.DOTALL):
        return found[0]
    raise SetupError(f"{path} holds no certificate in PEM format.")
