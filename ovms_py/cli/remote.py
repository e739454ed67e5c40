"""Commands for a server that is running. They find it by the flags that it was started with."""

import json
import re
import ssl
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any

from ovms_py.errors import SetupError
from ovms_py.memory import GIGABYTE
from ovms_py.model_files.text import read_text
from ovms_py.settings import ServerSettings

_TIMEOUT_SECONDS = 30
STATUS_HEADINGS = ("NAME", "STATE", "DEVICE", "PROCESS", "MEMORY", "CONTEXT", "RUNNING", "WAITING", "UNLOADS")


def status(server: ServerSettings) -> list[tuple[str, ...]]:
    """A row under STATUS_HEADINGS for each loaded model."""
    return [_row(model) for model in _call(server, "/v1/status")["models"]]


def unload(server: ServerSettings, name: str) -> str:
    is_loaded = _call(server, "/v1/unload", {"model": name})["loaded"]
    return f"{name} will be unloaded when its requests have ended" if is_loaded else f"{name} is unloaded"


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


def _call(server: ServerSettings, path: str, body: object = None) -> Any:
    url = server.url(server.addresses[0], server.port)
    request = urllib.request.Request(url + path, None if body is None else json.dumps(body).encode())
    if server.api_key:
        key = server.api_key.encode(errors="surrogateescape").decode("latin-1")
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    # No proxy, which is meant for the hub and would see the key.
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=_tls_context(server))
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=_TIMEOUT_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as refusal:
        raise SetupError(_explain(url, refusal)) from None
    except (OSError, HTTPException, ValueError) as error:
        raise SetupError(
            f"No ovms-py answers at {url}: {getattr(error, 'reason', error)}.\n"
            "Give the --rest_port, --rest_bind_address and --tls_certificate that it was started with."
        ) from None


def _tls_context(server: ServerSettings) -> ssl.SSLContext | None:
    """Trusts only the server's own certificate, under any host name, and even if it is self-signed."""
    if not server.tls_certificate:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=_first_certificate(server.tls_certificate))
    return context


def _first_certificate(path: Path) -> str:
    """Not those of its issuers, which vouch for other servers too."""
    if found := re.search(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", read_text(path), re.DOTALL):
        return found[0]
    raise SetupError(f"{path} holds no certificate in PEM format.")


def _explain(url: str, refusal: urllib.error.HTTPError) -> str:
    if refusal.code == 401:
        return f"The server at {url} needs its API key. Give it in --api_key_file or the variable API_KEY."
    try:
        return str(json.load(refusal)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"The server at {url} answered {refusal.code}. Is it ovms-py?"
