"""/api/pull and /api/delete under `ovms-py serve`, with a hub on loopback."""

import http.client
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import ollama
import pytest

from scripts.support.command import ScriptError
from scripts.support.launcher import serve
from scripts.support.mock_hub import READY, files_of, running_hub
from scripts.support.processes import is_running, wait_until
from scripts.support.tested_models import COMMAND, pulled
from tests.support import gguf_files

pytestmark = pytest.mark.slow

NAME, WEIGHTS = "acme/chat", "openvino_model.bin"
FRIEND = "https://app.example"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with running_hub(tmp_path_factory.mktemp("hub-home")) as hub:
        hub.models[NAME] = hub.models["acme/other"] = READY | {WEIGHTS: bytes(range(251)) * 4000}
        yield hub


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("repository") / "my models"


def serving(hub, repository, *flags, **variables):
    flags = ("--model_repository_path", repository, "--file_system_poll_wait_seconds", 0, *flags)
    return serve(*flags, command=[*COMMAND, "serve"], env=hub.env | variables)


@pytest.fixture(scope="module")
def server(hub, repository):
    with serving(hub, repository, "--allowed_origins", FRIEND) as server:
        yield server


@pytest.fixture
def client(server, repository):
    with ollama.Client(server.url, trust_env=False) as client:
        yield client
        for model in client.list().models:
            client.delete(model.model)
    assert not list(repository.glob("*"))


def delete(server, name=NAME, **options):
    return server.http.request("DELETE", "/api/delete", json={"model": name}, **options)


@contextmanager
def stalled_pull(hub, server, repository, stays=True):
    """Gives its lines, from half way through the weights."""
    hub.stall_at = WEIGHTS
    hub.go_on.clear()
    try:
        # This is what Open WebUI sends.
        with server.http.stream("POST", "/api/pull", json={"name": NAME, "insecure": True}) as response:
            lines = (json.loads(line) for line in response.iter_lines())
            assert next(lines) == {"status": "pulling manifest"}
            wait_until(lambda: any(repository.rglob(f"{WEIGHTS}.incomplete")), 60)
            yield lines if stays else response.close()
    finally:
        hub.stall_at = None
        hub.go_on.set()


def test_a_model_is_pulled_used_and_deleted_while_it_is_loaded(hub, server, client):
    name = "acme/embedder"
    hub.models[name] = files_of(pulled("embeddings"))
    lines = list(client.pull(name, stream=True))
    assert (lines[0].status, lines[-1].status) == ("pulling manifest", "success")
    largest = max(lines, key=lambda line: line.total or 0)
    counts = [line.completed for line in lines if line.digest == largest.digest]
    assert counts == sorted(counts) and counts[0] == 0 and counts[-1] == largest.total > 10**7
    assert largest.status == f"pulling {largest.digest.removeprefix('sha256:')[:12]}"
    assert [model.model for model in client.list().models] == [f"{name}:latest"]
    assert len(client.embed(name, "Hello").embeddings[0]) == 384
    assert server.http.get("/api/permissions").json()["delete"] == {name: {"allowed": True, "reason": None}}
    assert client.delete(f"{name}:latest").status == "success"
    assert not client.list().models and not is_running(server.workers(name)[0])


def test_gguf_files_are_pulled_used_and_deleted_by_their_tags(hub, client, repository, tmp_path):
    name, kinds = "acme/tiny-GGUF", ("Q5_0", "Q8_0")  # the first has to be converted
    files = {kind: gguf_files.write(tmp_path / kind, types={"ffn": kind}).read_bytes() for kind in kinds}
    hub.models[name] = {f"tiny-{kind}.gguf": data for kind, data in files.items()}
    for kind in kinds:
        client.pull(f"hf.co/{name}:{kind}")
    assert client.generate(f"hf.co/{name}:Q5_0", "ab", raw=True, options={"num_predict": 1}).done
    with pytest.raises(ollama.ResponseError, match="does not exist"):
        client.delete(f"{name}:Q4_K_M")
    with pytest.raises(ollama.ResponseError, match="one by one"):
        client.delete(f"{name}:latest")
    client.delete(f"hf.co/{name}:Q5_0")
    assert {model.model for model in client.list().models} == {f"{name}:latest", f"{name}:Q8_0"}
    assert not list((repository / name).rglob("*.bin"))
    client.delete(f"{name}:Q8_0")


def test_a_failure_says_why(client, server):
    with pytest.raises(ollama.ResponseError, match="not from Ollama's library") as failure:
        client.pull("llama3.2")
    assert failure.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="Check the spelling"):
        list(client.pull("acme/caht", stream=True))
    assert server.http.post("/api/pull", json={"model": "./folder"}).status_code == 400
    assert delete(server).status_code == 404


def test_a_model_with_a_users_file_is_kept(client, server, repository):
    client.pull(NAME)
    (notes := repository / NAME / "notes.txt").write_text("mine")
    refusal = delete(server)
    assert refusal.status_code == 409 and "notes.txt" in refusal.json()["error"]
    told = server.http.get("/api/permissions").json()["delete"][NAME]
    assert told == {"allowed": False, "reason": refusal.json()["error"]}
    notes.unlink()


def test_pulls_take_turns_and_one_model_is_fetched_once(hub, server, client, repository):
    hub.downloads.clear()
    with stalled_pull(hub, server, repository) as first:
        later = [client.pull(name, stream=True) for name in (NAME, "acme/other")]
        for lines in later:
            assert [next(lines).status for _ in range(2)] == ["pulling manifest", "waiting for another pull"]
        beat = next(later[0])  # Open WebUI would show a notice for each line without a digest
        assert beat.status == "waiting for another pull" and beat.digest
        hub.go_on.set()
        assert list(first)[-1] == {"status": "success"}
    assert [list(lines)[-1].status for lines in later] == ["success"] * 2
    assert hub.downloads.count(WEIGHTS) == 2


def test_a_client_that_leaves_stops_its_pull_and_the_next_one_resumes(hub, server, client, repository):
    with stalled_pull(hub, server, repository, stays=False):
        wait_until(lambda: "Its client has left" in server.log, 30)
    wait_until(lambda: "The next pull goes on" in server.log, 30)
    assert not (repository / NAME).exists()
    assert client.pull(NAME).status == "success" and hub.starts[WEIGHTS] > 0


def test_deleting_a_model_cancels_its_pull_and_frees_the_download(hub, server, client, repository):
    with ThreadPoolExecutor() as pool, stalled_pull(hub, server, repository) as lines:
        deletion = pool.submit(delete, server)
        assert "cancelled" in list(lines)[-1]["error"]
    assert deletion.result().status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": FRIEND},
        {"Origin": "app://obsidian.md"},
        {"Origin": "http://tauri.localhost"},
        {"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-origin"},
        {"Origin": "http://box.lan", "Host": "box.lan"},
        {"Origin": "http://host.docker.internal:8000", "Host": "host.docker.internal:8000"},
        {"Host": "llm.example"},
        {"X-Forwarded-For": "127.0.0.1"},
        {"Forwarded": "for=127.0.0.1"},
    ],
    ids=str,
)
def test_without_a_key_proxies_and_foreign_origins_are_refused(server, hub, headers):
    requests = hub.requests
    for refusal in (
        server.http.post("/api/pull", json={"model": NAME}, headers=headers),
        delete(server, headers=headers),
    ):
        assert refusal.status_code == 403 and "Without an API key" in refusal.json()["error"]
    assert not server.http.get("/api/permissions", headers=headers).json()["pull"]["allowed"]
    assert hub.requests == requests


def test_nginx_is_known_by_its_protocol(server, monkeypatch):
    monkeypatch.setattr(http.client.HTTPConnection, "_http_vsn_str", "HTTP/1.0")
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/api/pull", json.dumps({"model": NAME}))
    assert connection.getresponse().status == 403
    connection.close()


def test_the_servers_own_page_and_a_container_are_let_in(server):
    for headers in ({"Origin": server.url, "Sec-Fetch-Site": "same-origin"}, {"Host": "host.docker.internal:8000"}):
        assert delete(server, headers=headers).status_code == 404


def test_beyond_loopback_it_takes_a_key_and_the_flag(hub, tmp_path):
    exposed, key = ("--rest_bind_address", "0.0.0.0"), {"Authorization": "Bearer secret"}
    with serving(hub, tmp_path, *exposed, API_KEY="secret") as server:
        assert "--enable_model_management" in delete(server, headers=key).json()["error"]
    with pytest.raises(ScriptError, match=r"needs .* a key"), serving(hub, tmp_path, "--enable_model_management"):
        pass
    with serving(hub, tmp_path, *exposed, "--enable_model_management", API_KEY="secret") as server:
        assert server.http.post("/api/pull", json={"model": NAME}).status_code == 401
        server.http.headers.update(key | {"X-Forwarded-For": "127.0.0.1"})
        assert server.http.post("/api/pull", json={"model": NAME, "stream": False}).json() == {"status": "success"}
        assert delete(server).status_code == 200


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_shutdown_does_not_wait_for_a_pull(hub, tmp_path):
    with serving(hub, tmp_path, "--drain_seconds", 600) as server, stalled_pull(hub, server, tmp_path) as lines:
        server.process.terminate()
        assert "shutting down" in list(lines)[-1]["error"]
        assert server.process.wait(60) == 0 and "Traceback" not in server.log
    assert list(tmp_path.rglob(f"{WEIGHTS}.incomplete"))
