"""How a download reaches another machine: through which proxy, and trusting which certificates."""

import ipaddress
import os
import ssl
import urllib.request
from contextlib import suppress

import httpx

from ovms_py.errors import SetupError


def certificates() -> ssl.SSLContext:
    """certifi's or those of SSL_CERT_FILE, and the system's, which is where a company installs its own."""
    try:
        context = httpx.create_ssl_context()
    except OSError as error:
        raise SetupError(
            f"SSL_CERT_FILE names {os.environ.get('SSL_CERT_FILE')}, which is no readable file of certificates in PEM "
            f"format: {error.strerror}."
        ) from None
    context.load_default_certs()
    return context


def proxy_for(url: httpx.URL) -> str | None:
    """From the environment or Windows' settings. httpx fails on an IPv6 range in no_proxy, and ignores an IPv4 one."""
    proxies = urllib.request.getproxies()
    if not (proxy := proxies.get(url.scheme) or proxies.get("all")):
        return None
    exempt = [entry.strip() for entry in proxies.get("no", "").split(",")]
    if "*" in exempt or _is_in_a_range(url.host, exempt) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_in_a_range(host: str, entries: list[str]) -> bool:
    for entry in entries:
        with suppress(ValueError):  # one of the two is a name
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return True
    return False
