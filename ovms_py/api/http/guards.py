"""Who may use the server. These are plain ASGI middleware, which neither buffers a stream nor hides a disconnect."""

import hashlib
import hmac
import ipaddress
import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from urllib.parse import SplitResult, urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ovms_py.api.http.failures import Refused, error_response

KEY_HEADERS = ("x-api-key", "api-key")  # besides `Authorization: Bearer`
# The origins of desktop apps, which no page on the web can have. The last is Tauri's on Windows.
DESKTOP_ORIGINS = re.compile(r"(app|tauri|vscode-file|vscode-webview)://[^/\s]*|https?://tauri\.localhost")
# Nobody on the internet can point such a name at this machine.
_PRIVATE_NAME = re.compile(r"[^.]+|.+\.(localhost|local|lan|internal|home\.arpa|test)")
# PowerShell, monitors and crawlers begin their user agent as browsers do.
_BROWSER = re.compile(r"Mozilla/(?!.*(PowerShell/|compatible;))")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
_THIS_MACHINE = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")
# How a container reaches its host's loopback. A network's DNS can give these names to a foreign page too.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


class _Guard(ABC):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    @abstractmethod
    def refusal(self, scope: Scope, headers: Headers) -> Refused | None: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.refusal(scope, Headers(scope=scope)) if scope["type"] == "http" else None
        app = error_response(scope, refusal) if refusal else self._app
        await app(scope, receive, send)


class KeyGuard(_Guard):
    def __init__(self, app: ASGIApp, key: str, open_paths: re.Pattern[str]) -> None:
        super().__init__(app)
        self._open_paths = open_paths
        self._digest = hashlib.sha256(key.encode(errors="surrogateescape")).digest()

    def refusal(self, scope: Scope, headers: Headers) -> Refused | None:
        if scope["method"] in ("GET", "HEAD") and self._open_paths.fullmatch(scope["path"]):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", *map(headers.get, KEY_HEADERS)]
        keys = [key.strip(" ").encode("latin-1") for key in offered if key]
        # Digests are all of one length, so the time taken does not even tell the key's.
        if any(hmac.compare_digest(hashlib.sha256(key).digest(), self._digest) for key in keys):
            return None
        problem = "The API key is wrong." if keys else "This server needs an API key: 'Authorization: Bearer KEY'."
        return Refused(401, problem, code="invalid_api_key")


class OriginGuard(_Guard):
    """CORS only hides the reply from a foreign page. This keeps its request from running at all."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        super().__init__(app)
        self._allowed = allowed

    def refusal(self, scope: Scope, headers: Headers) -> Refused | None:
        origin = headers.get("origin")
        if origin is None or _is_allowed(origin, self._allowed) or headers.get("sec-fetch-site") == "same-origin":
            return None
        # A foreign page cannot set X-Forwarded-Host without a preflight, and that ends here.
        hosts = (headers.get("host", ""), headers.get("x-forwarded-host", "").partition(",")[0])
        if any(_same_place(_split(origin), _split(f"//{host.strip()}"), headers) for host in hosts):
            return None
        message = f"A web page at {origin} may not use this server. To let it, name it in --allowed_origins."
        return Refused(403, message, code="origin_not_allowed")


class RebindingGuard(_Guard):
    """A foreign page can point its own name at this server, and then counts as same-origin. That name gives it away.

    The address that a request arrives on says nothing, as a container or a proxy may stand between.
    """

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        super().__init__(app)
        self._allowed = allowed
        self._known_names = {socket.gethostname().lower(), *(_split(origin).hostname for origin in allowed)}

    def refusal(self, scope: Scope, headers: Headers) -> Refused | None:
        for origin in _page_origins(scope["method"], headers):
            if not _is_allowed(origin, self._allowed) and not self._is_safe(_split(origin).hostname or ""):
                message = (
                    f"A browser may not use this server as {origin}, since a foreign page could give it that name. "
                    "Name that origin in --allowed_origins, or set an API key."
                )
                return Refused(403, message, code="origin_not_allowed")
        return None

    def _is_safe(self, name: str) -> bool:
        name = name.removesuffix(".")
        return not name or name in self._known_names or bool(_PRIVATE_NAME.fullmatch(name)) or _is_address(name)


def is_proxied(scope: Scope) -> bool:
    """For a server on loopback. A proxy adds a header, passes on its own name or, as nginx does, speaks HTTP/1.0."""
    headers = Headers(scope=scope)
    host = _split(f"//{headers.get('host', '')}").hostname or ""
    is_asked_directly = _THIS_MACHINE.fullmatch(host) or (host in _CONTAINER_HOSTS and "origin" not in headers)
    return not is_asked_directly or scope["http_version"] == "1.0" or any(name in headers for name in _PROXY_HEADERS)


def is_foreign(scope: Scope) -> bool:
    """Whether any page but the server's own sent it. --allowed_origins makes no exception."""
    headers = Headers(scope=scope)
    own = f"{scope['scheme']}://{headers.get('host')}"
    return headers.get("origin", own) != own or headers.get("sec-fetch-site", "none") not in ("same-origin", "none")


def _is_allowed(origin: str, allowed: Sequence[str]) -> bool:
    return origin in allowed or bool(DESKTOP_ORIGINS.fullmatch(origin))


def _page_origins(method: str, headers: Headers) -> list[str]:
    """Where the page may be that sent a request. There is none if a program sent it.

    A browser names the origin, except in a GET or HEAD. Over plain HTTP it sends no Sec-Fetch headers either.
    """
    if "origin" in headers:
        return [headers["origin"]]
    if method not in ("GET", "HEAD") or not _BROWSER.match(headers.get("user-agent", "")):
        return []
    # A page can set X-Forwarded-Host itself, so that header may add a name and never replaces one.
    hosts = [headers.get("host", ""), *",".join(headers.getlist("x-forwarded-host")).split(",")]
    return [f"http://{host.strip()}" for host in hosts]


def _same_place(origin: SplitResult, host: SplitResult, headers: Headers) -> bool:
    default = 443 if origin.scheme == "https" else 80
    # nginx's usual `Host $host` drops the port.
    port_dropped = host.port is None and any(header in headers for header in _PROXY_HEADERS)
    same_port = port_dropped or (origin.port or default) == (host.port or default)
    return origin.hostname is not None and origin.hostname == host.hostname and same_port


def _split(url: str) -> SplitResult:
    """What cannot be read has no host, and so matches nothing."""
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        return urlsplit("")
    return parts


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
