"""The API key, and web pages of other origins. Only the headers name other hosts: every request goes to our server."""

import asyncio

import anthropic
import httpx
import pytest

from ovms_py.api.app import create_app
from ovms_py.settings import ServerSettings
from scripts.support.launcher import MODEL, serve_model
from scripts.support.processes import clean_environment
from tests.end_to_end.api.protocols import user

KEY = "sk-quiet-5ecret"
FRIEND = "https://app.example"
BODY = {"model": MODEL, "messages": user("Hello")}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"}


@pytest.fixture(scope="module")
def guarded(play):
    flags = ["--allowed_origins", f"{FRIEND}/", "--allowed_methods", "GET,POST", "--allow_credentials"]
    with serve_model(play.folder, *flags, "--metrics_enable", env=clean_environment() | {"API_KEY": KEY}) as server:
        yield server


def ask(server, headers):
    headers = {name: value.replace("PORT", str(server.port)) for name, value in headers.items()}
    return server.http.post("/v1/chat/completions", json=BODY, headers=headers)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"x-api-key": KEY}, 200),
        ({"api-key": KEY, "Authorization": "Bearer placeholder"}, 200),
        ({}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"x-api-key": f"{KEY}x"}, 401),
    ],
)
def test_the_key_is_taken_from_any_of_its_headers(guarded, headers, status):
    assert ask(guarded, headers).status_code == status


def test_a_key_that_is_not_ascii_is_only_wrong(guarded):
    assert guarded.http.get("/v1/models", headers={"x-api-key": b"\xff\xe9"}).status_code == 401


def test_everything_but_health_and_the_page_needs_the_key(guarded):
    paths = guarded.http.get("/openapi.json", headers={"x-api-key": KEY}).json()["paths"]
    routes = [(method, path, about["security"]) for path in paths for method, about in paths[path].items()]
    routes += [("get", path, ["key"]) for path in ("/openapi.json", "/v3/models", "/v3/v1/models", "/nowhere")]
    routes += [("get", path, ["key"]) for path in ("/v1/models/x/ready", "/health/", "/health%0A", "/v1/models/health")]
    unguarded = set()
    for method, path, security in routes:
        response = guarded.http.request(method, path.replace("{name}", MODEL))
        assert (response.status_code == 401) == bool(security), path
        if security:
            assert response.headers["www-authenticate"] == "Bearer"
            error = response.json()["error"]
            assert "API key" in error if path.startswith("/api/") else error["type"] == "authentication_error"
        else:
            unguarded.add(path)
    assert unguarded == {"/health", "/v2/health/live", "/v2/health/ready", "/v2/models/{name}/ready"}
    assert 401 not in (guarded.http.get("/").status_code, guarded.http.get("/page/any.js").status_code)
    assert guarded.http.get("/page/%2e%2e/v1/models").status_code == 404


def test_anthropics_client_gets_in_with_the_key_and_an_error_of_its_own_without(guarded):
    assert anthropic.Anthropic(base_url=guarded.url, api_key=KEY).messages.create(**BODY, max_tokens=1).id
    with pytest.raises(anthropic.AuthenticationError) as refused:
        anthropic.Anthropic(base_url=guarded.url, api_key="other").messages.create(**BODY, max_tokens=1)
    assert refused.value.body["type"] == "error"


def test_prompts_keys_and_forged_lines_stay_out_of_the_log(guarded):
    forged, headers = "x\nFORGED line\r\nFORGED\x1b[2J", {"x-api-key": KEY}
    broken = {"name": forged, "parameters": {"type": "object", "properties": {forged: {"type": forged}}}}
    for fields in (
        {},
        {"model": forged},
        {"temperature": "private words"},
        {"tools": [{"function": broken}], "tool_choice": "required", "max_tokens": 2},
    ):
        body = {"model": MODEL, "messages": user("private words")} | fields
        assert guarded.http.post(f"/v1/chat/completions?key={KEY}", json=body, headers=headers).status_code < 500
    guarded.http.get("/%0AFORGED", headers={"Authorization": "Bearer wrong-5ecret"})
    assert not any(text in guarded.log for text in ("5ecret", "private words", "\nFORGED", "\x1b[2J"))


def test_an_allowed_origin_passes_the_preflight_and_can_read_replies_and_errors(guarded):
    preflight = guarded.http.options("/v1/chat/completions", headers={"Origin": FRIEND, **PREFLIGHT})
    assert (preflight.status_code, preflight.headers["access-control-allow-methods"]) == (200, "GET, POST")
    for key, status in ((KEY, 200), ("other", 401)):
        response = ask(guarded, {"Origin": FRIEND, "x-api-key": key})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, FRIEND)
        assert response.headers["access-control-allow-credentials"] == "true"
    assert ask(guarded, {"Origin": "https://other.example", "x-api-key": KEY}).status_code == 403


@pytest.mark.parametrize(
    "origin",
    ["app://notes.example", "app://.", "tauri://localhost", "http://tauri.localhost", "vscode-webview://0a1b2c"],
)
def test_a_desktop_app_needs_no_flag_but_still_the_key(server, guarded, origin):
    for each, status in ((server, 200), (guarded, 401)):
        preflight = each.http.options("/api/chat", headers={"Origin": origin, **PREFLIGHT})
        assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, origin)
        response = ask(each, {"Origin": origin, "Sec-Fetch-Site": "cross-site", **BROWSER})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, origin)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://foreign.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": "file://"},
        {"Origin": "https://app.example/app://"},
        {"Origin": "http://tauri.localhost.foreign.example"},
        {"Origin": "http://tauri.localhost:8080"},
        {"Origin": "http://[bad"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://localhost:1", "Host": "localhost:PORT", "Sec-Fetch-Site": "same-site"},
        {"Origin": "http://rebound.example:PORT", "Host": "rebound.example:PORT"},
        {"Origin": "http://rebound.example", "Host": "rebound.example"},
        {"Origin": "http://localhost.rebound.example:PORT", "Host": "localhost.rebound.example:PORT"},
        {"Origin": "http://rebound.example.:PORT", "Host": "rebound.example.:PORT"},
        {"Origin": "http://rebound.example:PORT", "Host": "rebound.example:PORT", "X-Forwarded-For": "192.0.2.1"},
        {"Origin": "http://rebound.example:PORT", "Host": "rebound.example:PORT", "X-Forwarded-Host": "localhost"},
        {"Origin": "http://rebound.example", "Host": "rebound.example", "X-Forwarded-For": "192.0.2.1"},
        {"Origin": "http://rebound.example", "X-Forwarded-Host": "rebound.example"},  # a proxy has replaced Host
        {"Origin": "https://rebound.example:PORT", "Host": "rebound.example:PORT"},
    ],
)
def test_a_foreign_page_cannot_run_a_request(server, headers):
    before = server.metric("ovms_requests_accepted")
    response = ask(server, headers)
    assert (response.status_code, response.json()["error"]["code"]) == (403, "origin_not_allowed")
    assert "access-control-allow-origin" not in response.headers
    assert server.metric("ovms_requests_accepted") == before


def test_nor_pass_a_preflight_or_read_by_rebinding(server):
    assert server.http.options("/v1/models", headers={"Origin": FRIEND, **PREFLIGHT}).status_code == 403
    assert (
        server.http.get("/v1/models", headers={"Host": f"rebound.example:{server.port}", **BROWSER}).status_code == 403
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://127.0.0.1:PORT", **BROWSER},
        {"Origin": "http://localhost:9000", "Host": "localhost:9000", **BROWSER},  # a tunnel or a container's port
        {"Origin": "http://[::1]:PORT", "Host": "[::1]:PORT", **BROWSER},
        {"Host": "host.docker.internal:PORT", **BROWSER},
        {"Host": "llm.prod.svc:PORT"},  # no browser, through a sidecar
        {"Host": "llm.example:PORT", **BROWSER},  # a browser would name its origin
        {"Origin": "http://llm.lan:PORT", "Host": "llm.lan:PORT", **BROWSER},
        {"Origin": "https://llm.lan", "Host": "llm.lan", **BROWSER},
        {"Origin": "http://llm.lan", "Host": "llm.lan", "X-Forwarded-For": "192.0.2.1", **BROWSER},
        {"Origin": "http://llm.lan:81", "Host": "llm.lan", "X-Real-IP": "192.0.2.1", **BROWSER},
        {"Origin": "http://llm.lan", "Host": "llm.prod.svc", "X-Forwarded-Host": "llm.lan", **BROWSER},
        {"Origin": "https://llm.lan", "Sec-Fetch-Site": "same-origin", **BROWSER},
    ],
)
def test_own_pages_programs_containers_and_proxies_can(server, headers):
    assert ask(server, headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "llm.example", "X-Forwarded-For": "192.0.2.1", **BROWSER}, 403),
        ({"Host": "llm.example", "X-Forwarded-Host": "localhost", **BROWSER}, 403),
        ({"X-Forwarded-Host": "localhost, llm.example", **BROWSER}, 403),
        ({"Host": "llm.lan", **BROWSER}, 200),
        ({"Host": "llm.example", "User-Agent": "Mozilla/5.0 (Windows NT 10.0; en-US) PowerShell/7.5.0"}, 200),
        ({"Host": "llm.example", "User-Agent": "Mozilla/5.0 (Windows NT; en-US) WindowsPowerShell/5.1.26100"}, 200),
        ({"Host": "llm.example", "User-Agent": "Mozilla/5.0 (compatible; Monitor/2.0)"}, 200),
    ],
)
def test_only_a_browser_needs_a_safe_name_to_read(server, headers, status):
    assert server.http.get("/v1/models", headers=headers).status_code == status


def test_with_a_key_any_name_will_do(guarded):
    assert ask(guarded, {"Origin": "http://llm.example", "Host": "llm.example", "x-api-key": KEY}).status_code == 200


def test_the_names_are_checked_on_an_address_other_than_loopback():
    """As in a container. The application is called directly, so that no port is opened to the network."""
    app = create_app(None, ServerSettings(allowed_origins=[FRIEND]))

    async def get(headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://192.0.2.7:8000") as client:
            return await client.get("/v2/health/live", headers=BROWSER | headers)

    refused = asyncio.run(get({"Host": "llm.example:8000"}))
    assert refused.status_code == 403
    assert all(words in refused.text for words in ("http://llm.example:8000", "--allowed_origins", "API key"))
    for headers in ({}, {"Host": "llm.lan"}, {"Host": "app.example"}, {"Host": "llm.example", "Origin": FRIEND}):
        assert asyncio.run(get(headers)).status_code == 200


def test_a_star_allows_every_origin(play):
    with serve_model(play.folder, "--allowed_origins", "*", "--load_on_demand", ready="/v2/health/live") as server:
        response = server.http.get("/v1/models", headers={"Origin": FRIEND})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")
