"""Requests to the hub, and what to tell the user when one fails. huggingface_hub waits out rate limits."""

import logging
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import quote

import httpx
import huggingface_hub
from huggingface_hub import constants, errors, utils

from ovms_py import network
from ovms_py.errors import SetupError
from ovms_py.repository.pull.sources import NoSuchModel

_MESSAGE_LENGTH = 300


class NotAHub(Exception):
    """The answer is a web page, or otherwise not what a hub sends."""


class _Router(httpx.BaseTransport):
    """Chooses the proxy for each request, since the hub redirects a download to another host."""

    def __init__(self) -> None:
        self._transports: dict[tuple[str | None, bool], httpx.HTTPTransport] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        proxy, is_https = route = network.proxy_for(request.url), request.url.scheme == "https"
        if route not in self._transports:  # certificates are slow to load, and plain HTTP has none to verify
            self._transports[route] = httpx.HTTPTransport(verify=is_https and network.certificates(), proxy=proxy)
        return self._transports[route].handle_request(request)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()


@cache
def _set_up() -> None:
    logging.getLogger("huggingface_hub").handlers.clear()  # or each of its warnings would show twice
    logging.getLogger("huggingface_hub.utils._http").addFilter(_hide_password)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=_Router(), follow_redirects=True, timeout=None))


@contextmanager
def get(url: str, headers: dict[str, str], timeout: float) -> Iterator[httpx.Response]:
    """Its body is not read yet. A hub that is busy is asked again, and one that cannot be reached is not."""
    headers = utils.build_hf_headers() | headers  # type: ignore[attr-defined]
    with utils.http_stream_backoff(  # type: ignore[attr-defined]
        "GET", url, headers=headers, timeout=timeout, retry_on_exceptions=()
    ) as response:
        huggingface_hub.hf_raise_for_status(response)
        yield response


def model_info(name: str, revision: str | None) -> huggingface_hub.ModelInfo:
    """As `HfApi.model_info`, which gives up at the first sign of a busy hub."""
    utils.validate_repo_id(name)  # type: ignore[attr-defined]
    path = f"{name}/revision/{quote(revision, safe='')}" if revision else name
    with get(f"{constants.ENDPOINT}/api/models/{path}?blobs=true", {}, constants.HF_HUB_ETAG_TIMEOUT) as response:
        response.read()
    try:
        listing: dict[str, Any] = response.json()
        return huggingface_hub.ModelInfo(**listing)  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, KeyError):
        raise NotAHub from None


@contextmanager
def asking(name: str, revision: str | None) -> Iterator[None]:
    """Goes around all requests about a model. Raises SetupError for any fault but the disk's."""
    if constants.HF_HUB_OFFLINE:
        raise SetupError(f"{name} would have to be pulled, and HF_HUB_OFFLINE forbids that.")
    _set_up()
    hub = _without_password(constants.ENDPOINT)
    try:
        _refuse_malformed_token()
        yield
    except SetupError:
        raise
    except errors.HFValidationError as error:
        raise SetupError(str(error)) from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"{name} has no revision {revision}. See {hub}/{name}/commits.") from None
    except errors.HfHubHTTPError as error:
        is_unknown = isinstance(error, errors.RepositoryNotFoundError) or error.response.status_code == 404
        failure = NoSuchModel if is_unknown and not isinstance(error, errors.GatedRepoError) else SetupError
        raise failure(_explain_refusal(name, error)) from None
    except NotAHub:
        raise SetupError(
            f"{hub} answered with a web page or other text, and not with the files of {name}.\n"
            "Check that HF_ENDPOINT is the address of a hub. If the network asks you to sign in, do so in a browser."
        ) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = _one_line(str(error.__cause__ or error))
        raise SetupError(f"Cannot fetch {name} from {hub}: {cause}\n{_network_remedy(error)}") from None


def is_untrusted(error: BaseException | None) -> bool:
    """Whether a certificate caused it."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _network_remedy(error: Exception) -> str:
    if is_untrusted(error):
        return (
            "If a proxy or a mirror has its certificate from a private authority, install that authority's in the "
            "system, or set SSL_CERT_FILE to a PEM file that holds it."
        )
    return "Check the network, https_proxy and HF_ENDPOINT, then pull again to go on."


def _explain_refusal(name: str, error: errors.HfHubHTTPError) -> str:
    hub, status = _without_password(constants.ENDPOINT), error.response.status_code
    said = _one_line(error.server_message or "").rstrip(".")
    answer = f"HTTP {status}: {said}" if said else f"HTTP {status}"
    has_token = "authorization" in error.response.request.headers
    if has_token and status == 401:
        return (
            f"{hub} does not accept the token in {_token_origin()} ({answer}).\n"
            f"Set HF_TOKEN to a new one from {hub}/settings/tokens. A public model needs none, so you can remove it."
        )
    if isinstance(error, errors.GatedRepoError):
        if has_token:
            return (
                f"{name} is gated, and the token in {_token_origin()} does not open it ({answer}).\n"
                f"Accept its terms at {hub}/{name} with that token's account, and wait until they are approved."
            )
        return f"{name} is gated. Accept its terms at {hub}/{name}, then set HF_TOKEN to your access token."
    if status == 403 and "html" in error.response.headers.get("Content-Type", ""):
        return f"A proxy or a firewall blocks {error.response.url.host} ({answer}). Check https_proxy and HF_ENDPOINT."
    if has_token and status == 403:
        return (
            f"The token in {_token_origin()} gives no access to {name} ({answer}).\n"
            f"At {hub}/settings/tokens, let it read this model, or gated models."
        )
    if status in (401, 403, 404):
        # To a stranger who asks for a model that does not exist, the hub speaks of a wrong password.
        answer = f"HTTP {status}" if status == 401 else answer
        remedy = f"check whose token is in {_token_origin()}" if has_token else "set HF_TOKEN"
        return f"{hub} does not give out {name} ({answer}). Check the spelling; for a private model, {remedy}."
    hint = " With HF_TOKEN set, the limit is higher." if status == 429 and not has_token else ""
    return f"{hub} answered {answer} for {name}. Pull again later to go on.{hint}"


def _refuse_malformed_token() -> None:
    """httpx's own error would quote it."""
    header = utils.build_hf_headers().get("authorization", "")  # type: ignore[attr-defined]
    if not (header.isascii() and header.isprintable()):
        raise SetupError(f"The token in {_token_origin()} has characters that no token has. Copy it again.")


def _without_password(text: str) -> str:
    """A mirror's address may hold one, and these messages reach the log and a server's clients."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _hide_password(record: logging.LogRecord) -> bool:
    record.msg, record.args = _without_password(record.getMessage()), ()
    return True


def _token_origin() -> str:
    variables = (name for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN") if os.environ.get(name, "").strip())
    return next(variables, constants.HF_TOKEN_PATH)


def _one_line(text: str) -> str:
    """Another machine's words, made safe for a terminal."""
    return "".join(filter(str.isprintable, text.strip().partition("\n")[0]))[:_MESSAGE_LENGTH]
