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

_HEALTH = re.compile(r"/health|/v2/health/(live|ready)|/v2/models/.+/ready")
_PAGE = re.compile(r"/|/page/.*")
# Nobody on the internet can point such a name at this machine.
_PRIVATE_NAME = re.compile(r"[^.]+|.+\.(localhost|local|internal|home\.arpa|test)")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


def is_open(path: str) -> bool:
    """Probes carry no key, and the page must load before it can ask for one."""
    return bool(_HEALTH.fullmatch(path) or _PAGE.fullmatch(path))


class _Guard(ABC):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    @abstractmethod
    def refusal(self, scope: Scope, headers: Headers) -> Refused | None: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.refusal(scope, Headers(scope=scope)) if scope["type"] == "http" else None
        app = error_response(scope["path"], refusal) if refusal else self._app
        await app(scope, receive, send)


class KeyGuard(_Guard):
    def __init__(self, app: ASGIApp, key: str) -> None:
        super().__init__(app)
        self._digest = hashlib.sha256(key.encode(errors="surrogateescape")).digest()

    def refusal(self, scope: Scope, headers: Headers) -> Refused | None:
        if scope["method"] in ("GET", "HEAD") and is_open(scope["path"]):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key"), headers.get("api-key")]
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
        if origin is None or origin in self._allowed or headers.get("sec-fetch-site") == "same-origin":
            return None
        # A foreign page cannot set X-Forwarded-Host without a preflight, and that ends here.
        hosts = (headers.get("host", ""), headers.get("x-forwarded-host", "").partition(",")[0])
        if any(_same_place(_split(origin), _split(f"//{host.strip()}"), headers) for host in hosts):
            return None
        return _foreign(origin)


class RebindingGuard(_Guard):
    """A foreign page can point its own name at 127.0.0.1, and then counts as same-origin. That name gives it away."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        super().__init__(app)
        self._known_names = {socket.gethostname().lower(), *(_split(origin).hostname for origin in allowed)}

    def refusal(self, scope: Scope, headers: Headers) -> Refused | None:
        origin, host = headers.get("origin", ""), _split("//" + headers.get("host", ""))
        name = (host.hostname or "").removesuffix(".")
        address, port = scope.get("server") or ("", None)
        from_browser = origin or headers.get("user-agent", "").startswith("Mozilla/")
        if not from_browser or not _is_loopback(address):
            return None
        if not name or name in self._known_names or _PRIVATE_NAME.fullmatch(name) or _address(name):
            return None
        # A page can send a proxy's headers. It cannot name another port than it connects to, nor reach us by HTTPS.
        proxied = (host.port or 80) != port and any(header in headers for header in _PROXY_HEADERS)
        return None if proxied or _split(origin).scheme == "https" else _foreign(origin or f"http://{host.netloc}")


def _foreign(origin: str) -> Refused:
    message = f"A web page at {origin} may not use this server. To let it, name it in --allowed_origins."
    return Refused(403, message, code="origin_not_allowed")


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


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return (address := _address(name)) is not None and address.is_loopback
