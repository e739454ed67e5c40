"""A hub that is busy, refuses a token, lies behind a proxy or a private certificate, or is no hub at all."""

import datetime
import ipaddress
import ssl
import time
from types import SimpleNamespace

import httpx
import huggingface_hub
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from huggingface_hub import constants
from huggingface_hub.utils import _http

from ovms_py.errors import SetupError
from ovms_py.network import proxy_for
from scripts.support.mock_hub import READY, files_of, running_hub

NAME, WEIGHTS, LISTING = "acme/chat", "openvino_model.bin", ""
PULL = ("--pull", "--source_model", NAME)
PAGE = (200, b"\n<!DOCTYPE html><title>Sign in</title>", {"Content-Type": "text/html"})


@pytest.fixture
def waits(monkeypatch):
    """The seconds for which the hub's client would have slept."""
    waits = []
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=waits.append, monotonic=time.monotonic, time=time.time))
    return waits


@pytest.fixture
def refusal(command, repository):
    def pull():
        with pytest.raises(SetupError) as raised:
            command(*PULL)
        assert not repository.exists()
        return str(raised.value)

    return pull


@pytest.mark.parametrize("asked", [LISTING, WEIGHTS])
@pytest.mark.parametrize(
    ("status", "headers", "least"),
    [(429, {"RateLimit": '"resolvers";r=0;t=12'}, 12), (429, {"Retry-After": "40"}, 40), (503, {}, 1)],
)
def test_a_busy_hub_is_given_the_time_that_it_asks_for(hub, command, repository, waits, asked, status, headers, least):
    hub.answers[asked] = [(status, b"", headers)]
    command(*PULL)
    assert READY.items() <= files_of(repository / NAME).items()
    assert least <= sum(waits) <= least + 2


def test_a_rate_limit_that_never_ends_is_named(hub, refusal, waits):
    hub.answers[LISTING] = [(429, b"", {})] * 20
    assert "HTTP 429" in (said := refusal()) and "With HF_TOKEN set" in said


@pytest.mark.parametrize(
    ("asked", "status", "code", "message", "remedy"),
    [
        (LISTING, 401, "", "Invalid credentials in Authorization header", "a new one"),
        ("config.json", 401, "GatedRepo", "Access to model acme/chat is restricted", "a new one"),
        ("config.json", 403, "GatedRepo", "You are not in the authorized list", "Accept its terms"),
        ("config.json", 403, "", "Please enable access to public gated repositories", "let it read"),
        (LISTING, 404, "RepoNotFound", "Repository not found", "whose token"),
    ],
)
def test_a_refused_token_is_named_in_the_hubs_words(hub, refusal, monkeypatch, asked, status, code, message, remedy):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    hub.answers[asked] = [(status, b"", {"X-Error-Code": code, "X-Error-Message": message})]
    said = refusal()
    assert message in said and remedy in said and "in HF_TOKEN" in said and "made-up-token" not in said


@pytest.mark.parametrize("answer", [(404, b"", {}), PAGE])
def test_a_mirrors_password_is_not_printed(hub, refusal, monkeypatch, caplog, waits, answer):
    monkeypatch.setattr(constants, "ENDPOINT", hub.env["HF_ENDPOINT"].replace("//", "//me:sesame@"))
    hub.answers[LISTING] = [(503, b"", {}), answer]
    assert hub.env["HF_ENDPOINT"] in (said := refusal()) and "sesame" not in said
    warnings = "".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert hub.env["HF_ENDPOINT"] in warnings and "sesame" not in warnings


def test_the_token_does_not_follow_a_download_to_another_server(hub, refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    with running_hub(tmp_path) as other:
        other.models, other.gated[NAME] = hub.models, "made-up-token"
        hub.answers["config.json"] = [
            (302, b"", {"Location": f"{other.env['HF_ENDPOINT']}/{NAME}/resolve/main/config.json"})
        ]
        assert "then set HF_TOKEN" in refusal() and other.requests == 1


def test_a_token_in_curly_quotes_is_not_printed(refusal, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "“made-up-token”")
    assert refusal() == "The token in HF_TOKEN has characters that no token has. Copy it again."


@pytest.mark.parametrize(
    ("asked", "answer", "said"),
    [
        (LISTING, PAGE, "answered with a web page"),
        (LISTING, (200, b"[]", {}), "HF_ENDPOINT is the address of a hub"),
        ("config.json", PAGE, "answered with a web page"),
        (LISTING, (403, *PAGE[1:]), "A proxy or a firewall blocks 127.0.0.1"),
    ],
)
def test_a_web_page_is_not_taken_for_a_model(hub, refusal, asked, answer, said):
    hub.answers[asked], hub.lists_sizes = [answer], False
    assert said in refusal()


def test_a_proxy_is_used_beside_an_ipv6_range_in_no_proxy(hub, command, monkeypatch, tmp_path):
    with running_hub(tmp_path) as proxy:  # it answers for the host that it is asked for
        proxy.models = hub.models
        monkeypatch.setenv("http_proxy", proxy.env["HF_ENDPOINT"])
        monkeypatch.setenv("no_proxy", "localhost,fd00::/8,[::1]")
        command(*PULL)
    assert WEIGHTS in proxy.downloads and not hub.requests


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [("[fd00::5]:8080", True), ("10.1.2.3", True), ("hub.corp.test", True), ("[fe80::1]", False), ("a.test", False)],
)
def test_no_proxy_takes_names_and_ranges(monkeypatch, host, is_direct):
    monkeypatch.setenv("https_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", "fd00::/8, 10.0.0.0/8,.corp.test")
    assert proxy_for(httpx.URL(f"https://{host}/")) == (None if is_direct else "http://127.0.0.1:3128")


def private_certificate(path):
    """For 127.0.0.1, signed by itself. Gives a server's context."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=private")
    day, now = datetime.timedelta(days=1), datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    path.write_bytes(builder.add_extension(host, critical=False).sign(key, hashes.SHA256()).public_bytes(pem))
    secret = path.with_suffix(".key")
    secret.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, secret)
    return context


def test_a_private_certificate_gets_a_remedy_that_works(hub, command, refusal, monkeypatch, tmp_path):
    with running_hub(tmp_path, private_certificate(tmp_path / "ca.pem")) as private:
        private.models, endpoint = hub.models, private.env["HF_ENDPOINT"]
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert "set SSL_CERT_FILE" in refusal()
        huggingface_hub.close_session()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "mistyped.pem"))
        assert "mistyped.pem, which is no readable file" in refusal()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        command(*PULL)
    assert WEIGHTS in private.downloads
