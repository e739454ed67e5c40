"""Images on the hosts that --allowed_media_domains names."""

import asyncio
import ssl
from collections.abc import Sequence
from functools import cache
from http.cookiejar import CookieJar

import httpx

from ovms_py import network
from ovms_py.images import limits
from ovms_py.images.limits import Unusable, check_bytes

_ANY_HOST = "all"
# Images are compressed already, and a small reply must not unpack to a huge one.
_HEADERS = {"User-Agent": "ovms-py", "Accept": "image/png,image/jpeg,image/webp,image/gif,image/avif,*/*;q=0.1"}
_HEADERS["Accept-Encoding"] = "identity"
_certificates = cache(network.certificates)


async def download(source: str, allowed: Sequence[str]) -> bytes:
    """A refusal names no more of the URL than its host, as the rest may hold a secret."""
    if not allowed:
        raise Unusable("this server fetches no URLs. Send a data: URL, or start it with --allowed_media_domains")
    try:
        certificates = await asyncio.to_thread(_certificates)
        async with asyncio.timeout(limits.DOWNLOAD_SECONDS):
            return await _follow(httpx.URL(source), allowed, certificates)
    except TimeoutError:
        raise Unusable(f"the download took more than {limits.DOWNLOAD_SECONDS} seconds") from None
    except (httpx.InvalidURL, ValueError):
        raise Unusable("the URL is not valid") from None
    except httpx.HTTPError as error:
        # Another protocol's error would quote what the peer said.
        cause = error if isinstance(error, httpx.ConnectError) else type(error).__name__
        raise Unusable(f"the download failed: {cause}") from None


async def _follow(url: httpx.URL, allowed: Sequence[str], certificates: ssl.SSLContext) -> bytes:
    cookies = CookieJar()
    for redirects in range(limits.REDIRECTS + 1):
        _check_host(url, allowed, "the URL redirects to" if redirects else "the URL names")
        transport = httpx.AsyncHTTPTransport(verify=certificates, proxy=network.proxy_for(url))
        client = httpx.AsyncClient(transport=transport, headers=_HEADERS, cookies=cookies, timeout=None)
        async with client, client.stream("GET", url) as response:
            if response.next_request is None:
                return await _receive(response)
            url = response.next_request.url
    raise Unusable(f"the URL redirects more than {limits.REDIRECTS} times")


def _check_host(url: httpx.URL, allowed: Sequence[str], how: str) -> None:
    """On the very URL that is then fetched, so that no two parsers can disagree about its host."""
    if url.scheme not in ("http", "https"):
        raise Unusable(f"{how} a scheme other than http and https")
    if not url.host or not 0 <= (url.port or 0) < 2**16:
        raise Unusable("the URL is not valid")
    names = {_ANY_HOST, url.host, url.raw_host.decode(), url.netloc.decode()}
    if names.isdisjoint(entry.strip().lower() for entry in allowed):
        raise Unusable(f"{how} the host {url.host[:255]!r}, which is not in --allowed_media_domains")


async def _receive(response: httpx.Response) -> bytes:
    if not response.is_success:
        raise Unusable(f"the download failed with status {response.status_code}")
    check_bytes(int(response.headers.get("content-length", 0)))
    file = bytearray()
    async for chunk in response.aiter_raw():
        file += chunk
        check_bytes(len(file))
    return bytes(file)
