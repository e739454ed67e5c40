"""Where images may come from, and how many. Every host here is a mock on loopback."""

import asyncio
import base64
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest
from cachetools import FIFOCache

from io_processing.conversation import Image
from ovms_py.errors import InvalidRequest, Overloaded
from ovms_py.images import files, limits, load_images, loading
from ovms_py.settings import ServerSettings
from tests.support.pictures import data_url, quarters, saved

PIXELS = quarters().tobytes()
PNG = saved(quarters())


def load(*sources, **settings):
    images = [Image(str(source), f"images[{index}]") for index, source in enumerate(sources)]
    return asyncio.run(load_images(images, ServerSettings(**settings)))


def refusal(*sources, **settings):
    """Of the last source."""
    with pytest.raises(InvalidRequest) as raised:
        load(*sources, **settings)
    assert raised.value.param == f"images[{len(sources) - 1}]" and raised.value.param in raised.value.message
    return raised.value.message


@pytest.mark.parametrize(
    "source",
    [
        data_url(PNG),
        data_url(PNG).replace("image/png", "image/jpeg"),
        data_url(PNG).replace("image/png", "application/octet-stream;name=a.png"),
        data_url(PNG).rstrip("="),
        " DATA:;BASE64, " + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode(),
        base64.b64encode(PNG).decode(),
    ],
    ids=["plain", "wrong type", "no image type", "unpadded", "in lines", "URL-safe", "bare"],
)
def test_base64_as_people_write_it(source):
    assert load(source)[0].rgb == PIXELS


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "GIF", "BMP", "AVIF"])
def test_bare_base64_of_each_format(kind):
    assert load(base64.b64encode(saved(quarters(), kind)).decode())[0].width == 64


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (f"data:image/png;base64,{base64.b64encode(PNG)}", "not valid base64"),
        ("data:image/png;base64,äöü", "not valid base64"),
        ("data:image/png;base64,", "empty"),
        ("data:image/svg+xml,<svg/>", "must have the form"),
        (data_url(b"Hello"), "not a PNG"),
        ("", "neither"),
        ("A" * 5000, "neither"),
    ],
    ids=lambda value: value[:25],
)
def test_a_broken_image_is_named(source, cause):
    assert cause in refusal(data_url(PNG), source)


def test_the_limits_of_a_request(monkeypatch):
    assert len(load(*[data_url(PNG)] * limits.COUNT)) == limits.COUNT
    assert "limit of 256" in refusal(*[data_url(PNG)] * (limits.COUNT + 1))
    monkeypatch.setattr(limits, "REQUEST_PIXELS", 2 * 64 * 32)
    assert "together" in refusal(*[data_url(PNG)] * 3)
    monkeypatch.setattr(limits, "FILE_BYTES", 2**20)
    assert "limit of 1 MiB" in refusal(data_url(PNG.ljust(2**20 + 1)))


@pytest.fixture
def decoded(monkeypatch):
    """The files that get decoded, beside a cache with room for three pictures."""
    seen, decode = [], loading.decode
    monkeypatch.setattr(loading, "decode", lambda file: seen.append(file) or decode(file))
    monkeypatch.setattr(loading, "_recent", FIFOCache(3))
    monkeypatch.setattr(loading, "_held", type(loading._held)())
    return seen


def test_a_turn_decodes_only_what_the_cache_has_no_room_for(decoded):
    history, counts = [], []
    for turn in range(6):
        history.append(data_url(saved(quarters(10 + turn))))
        decoded.clear()
        assert [picture.width for picture in load(*history)] == list(range(10, 11 + turn))
        counts.append(len(decoded))
    assert counts == [1, 1, 1, 1, 2, 3] and len(loading._held) == 3


def test_no_more_is_decoded_while_other_requests_hold_too_much(decoded, monkeypatch):
    monkeypatch.setattr(loading, "_HELD_BYTES", 3.5 * len(PIXELS))
    held = load(*[data_url(PNG + b" " * count) for count in range(4)])
    with pytest.raises(Overloaded):
        load(data_url(PNG + b"other"))
    held.clear()
    assert load(data_url(PNG + b"other"))[0].rgb == PIXELS


@pytest.fixture
def media(tmp_path):
    """The allowed folder, beside one whose name begins the same."""
    for folder in ("media", "media-private"):
        (tmp_path / folder / "sub").mkdir(parents=True)
        (tmp_path / folder / "sub" / "a ä.png").write_bytes(PNG)
    return tmp_path / "media"


def test_a_file_in_the_allowed_folder_is_read_afresh(media, monkeypatch):
    file, link = media / "sub" / "a ä.png", media.with_name("link")
    link.symlink_to(media)
    (media / "inner.png").symlink_to(file)
    monkeypatch.chdir(media)
    names = (file, file.as_uri(), "sub/a ä.png", media / "sub/../inner.png", link / "inner.png")
    assert {picture.rgb for picture in load(*names, allowed_local_media_path=link)} == {PIXELS}
    assert "--allowed_local_media_path" in refusal(file)
    file.write_bytes(saved(quarters(10)))
    assert load(file, allowed_local_media_path=media)[0].width == 10


def test_nothing_leads_out_of_the_folder(media):
    private = media.with_name("media-private")
    (media / "file.png").symlink_to(private / "sub/a ä.png")
    (media / "folder").symlink_to(private / "sub")
    ways = ["../media-private/sub/a ä.png", "../missing.png", "file.png", "folder/a ä.png", "folder/../sub/a ä.png"]
    names = [private / "sub/a ä.png", f"{media.as_uri()}/%2e%2e/media-private/sub/a ä.png"]
    assert {refusal(name, allowed_local_media_path=media) for name in [*names, *(media / way for way in ways)]} == {
        "images[0]: could not process image: the file is outside --allowed_local_media_path"
    }


def test_nor_does_a_link_that_appears_after_the_check(media, monkeypatch):
    open_below = files._open_below

    def swap_first(folder, path):
        (media / "sub").rename(media / "old")
        (media / "sub").symlink_to(media.with_name("media-private") / "sub")
        return open_below(folder, path)

    monkeypatch.setattr(files, "_open_below", swap_first)
    assert "cannot be read" in refusal(media / "sub/a ä.png", allowed_local_media_path=media)


def test_what_is_no_image_file_is_refused_without_waiting(media):
    os.mkfifo(media / "pipe")
    with (media / "huge").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    for name, cause in {"pipe": "not that of a file", "": "not that of a file", "no": "No such", "huge": "48"}.items():
        assert cause in refusal(media / name, allowed_local_media_path=media)


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, target = self.path.partition("?")
        if route == "/stall":
            self.rfile.read(1)  # until the client leaves
            return
        self.send_response({"/to": 302, "/loop": 307, "/missing": 404}.get(route, 200))
        self.send_header("Location", unquote(target) or "/loop")
        if route == "/huge":
            self.send_header("Content-Length", str(limits.FILE_BYTES + 1))
        self.end_headers()
        self.wfile.write(PNG)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    """One mock under two names, of which the tests allow `url` and not `other`."""
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked = []
        server.url, server.other = (f"http://{name}:{server.server_port}" for name in ("127.0.0.1", "localhost"))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


ALLOWED = {"allowed_media_domains": ["127.0.0.1"]}


def test_an_allowed_host_is_fetched_also_through_a_redirect(host):
    assert [picture.rgb for picture in load(f"{host.url}/a", f"{host.url}/to?/a", **ALLOWED)] == [PIXELS] * 2
    for entry in ("all", "LocalHost", f"localhost:{host.server_port}"):
        assert load(f"{host.other}/a", allowed_media_domains=[entry])[0].rgb == PIXELS
    assert "--allowed_media_domains" in refusal(f"{host.url}/a")


def test_nothing_leads_to_another_host(host, media):
    secret = f"{host.other}/secret"
    for url in (
        secret,
        secret.replace("//", "//127.0.0.1@"),
        secret.replace("//", "//127.0.0.1:80@"),
        f"{secret}#@127.0.0.1/",
        f"{host.url}/to?{quote(secret)}",
        f"{host.url}/to?{quote(secret.removeprefix('http:'))}",
        f"{host.url}/to?{quote('/to?' + quote(secret))}",
    ):
        message = refusal(url, **ALLOWED)
        assert "'localhost', which is not in --allowed_media_domains" in message and "secret" not in message
    for entry in ("host", "local", "ost", "localhost:1"):
        assert "not in --allowed_media_domains" in refusal(secret, allowed_media_domains=[entry])
    to_file = f"{host.url}/to?{quote((media / 'sub/a ä.png').as_uri())}"
    assert "scheme" in refusal(to_file, allowed_local_media_path=media, **ALLOWED)
    assert "/secret" not in host.asked


def test_a_download_that_fails_gets_the_cause(host, monkeypatch):
    for route, cause in {"missing": "status 404", "loop": "more than 5 times", "huge": "48 MiB"}.items():
        assert cause in refusal(f"{host.url}/{route}", **ALLOWED)
    assert "scheme" in refusal(host.url.replace("http", "ftp"), **ALLOWED)
    assert "not valid" in refusal(f"{host.url}x/", **ALLOWED)
    monkeypatch.setattr(limits, "FILE_BYTES", len(PNG) - 1)
    assert "over the limit" in refusal(f"{host.url}/without-a-length", **ALLOWED)
    monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 0.05)
    assert "took more than" in refusal(f"{host.url}/stall", **ALLOWED)
