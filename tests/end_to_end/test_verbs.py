"""The verbs of the real command, as a person at a terminal and a script use them."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from scripts.support import playback
from scripts.support.launcher import serve
from scripts.support.mock_hub import READY, files_of, running_hub
from scripts.support.processes import free_port, is_running, wait_until
from scripts.support.tested_models import COMMAND
from tests.end_to_end.api import script
from tests.support.gguf_files import stand_in
from tests.support.terminal import CTRL_C, CTRL_D, UP, in_terminal

pytestmark = pytest.mark.slow

REPLIES = {
    "long": " ".join(f"{number}" for number in range(100, 700)) + " END",
    "escapes": "a\x1b]0;title\x07b\x1b[2Jc\x9b1md\re\u2028f",
    "text": "One, two, three.",
    "call": script.thought("I need the weather.") + script.OSLO,
    "answer": script.thought("Now I know.") + script.ANSWER,
}


class User:
    """With folders, a hub and a port of their own."""

    def __init__(self, home, hub):
        self.home, self.hub, self.port = home, hub, free_port()
        self.models = home / "data/ovms-py/models"
        self.env = hub.env | {"XDG_DATA_HOME": str(home / "data"), "XDG_CACHE_HOME": str(home / "cache")}

    def command(self, verb, *words):
        port = ["--rest_port", self.port] if verb in ("run", "ps", "stop") else []
        return list(map(str, [*COMMAND, verb, *port, *words]))

    def run(self, *words, piped="", status=0):
        options = {"input": piped, "capture_output": True, "text": True, "env": self.env, "cwd": self.home}
        result = subprocess.run(self.command(*words), **options)
        assert result.returncode == status, result.stderr
        return result

    def json(self, *words):
        return json.loads(self.run(*words, "--json").stdout)

    def terminal(self, *words):
        return in_terminal(self.command(*words), env=self.env, cwd=self.home)


@contextmanager
def new_user(home):
    with running_hub(home / "hub") as hub:
        yield User(home, hub)


@pytest.fixture
def user(tmp_path):
    with new_user(tmp_path) as user:
        yield user


@pytest.fixture(scope="module")
def play():
    return playback.build(REPLIES, "hermes3", template=script.TEMPLATE)


@pytest.fixture(scope="module")
def served(play, tmp_path_factory):
    """A user whose `serve` began with no model, and who then pulled one."""
    with new_user(tmp_path_factory.mktemp("served")) as user:
        user.hub.models["acme/chat"] = files_of(play.folder)
        with serve(command=[*COMMAND, "serve"], env=user.env) as user.server:
            user.port = user.server.port
            assert user.server.openai.models.list().data == []
            user.run("pull", "acme/chat", *script.PARSERS)
            yield user


def test_a_script_gets_only_the_answer_from_the_running_server(served, play):
    result = served.run("run", "CHAT", play.cue("answer"), "--verbose", piped="word " * 500)
    assert result.stdout == f"{script.ANSWER}\n"
    assert "Thinking...\nNow I know.\n...done thinking.\n" in result.stderr
    assert int(re.search(r"(\d+) tokens read", result.stderr)[1]) > 500
    assert [(it["name"], it["process"]) for it in served.json("ps")] == [
        ("acme/chat", served.server.workers("acme/chat")[-1])
    ]


def test_a_chat_in_a_terminal(served, play):
    def tokens_read(lines):
        return int(re.search(r"(\d+) tokens read", "\n".join(lines))[1])

    (served.home / "tools.json").write_text(json.dumps(script.CHAT_TOOLS))
    with served.terminal("run", "acme/chat", "--tools", "tools.json", "--verbose") as terminal:
        terminal.wait_for(">>> Send a message")
        terminal.type(play.cue("long") + "\r")
        wait_until(lambda: "100 101 102" in "".join(terminal.lines))
        terminal.type(CTRL_C)
        terminal.wait_for(">>> Send a message")
        assert "Stopped." in terminal.lines and "END" not in "".join(terminal.lines)
        wait_until(lambda: "reason=client_left" in served.server.log)

        terminal.enter("/clear")
        assert terminal.enter(play.cue("escapes"))[0] == r"a\x1b]0;title\x07b\x1b[2Jc\x9b1mde\u2028f"
        assert terminal.screen.title == "" and "Stopped." in terminal.lines

        terminal.enter("/clear")
        first = terminal.enter(play.cue("text"))
        assert tokens_read(terminal.enter(UP)) > tokens_read(first)
        terminal.enter("/clear")
        again = terminal.enter(UP + UP)
        assert first[0] == again[0] == REPLIES["text"] and tokens_read(again) == tokens_read(first)

        called = terminal.enter(play.cue("call"), until="get_weather returns:")
        assert called[:5] == [
            *("Thinking...", "I need the weather.", "...done thinking.", ""),
            'Call: get_weather({"city": "Oslo"})',
        ]
        answered = terminal.enter(play.cue("answer"))
        assert script.ANSWER in answered
        colours = [terminal.screen.buffer[terminal.lines.index(it)][0].fg for it in ("Now I know.", script.ANSWER)]
        assert colours == ["brightblack", "default"]

        assert "is not a command" in terminal.enter("/bey")[0]
        terminal.type(CTRL_D)
        assert terminal.end() == 0


def test_serve_sees_models_come_and_go(served, play):
    def stored():
        return {model["name"]: model for model in served.server.http.get("/v1/stored").json()["models"]}

    served.hub.models["acme/new"] = files_of(play.folder)
    assert served.run("run", "acme/new", piped=play.cue("text")).stdout == REPLIES["text"] + "\n"
    (listed,) = (model for model in served.json("ls") if model["name"] == "acme/new")
    assert stored()["acme/new"]["size_bytes"] == listed["size_bytes"] > 0
    assert stored()["acme/new"]["loaded"]["device"] == "CPU"
    assert served.run("stop", "new").stdout == "acme/new is unloaded\n"
    assert stored()["acme/new"]["loaded"] is None
    assert served.json("rm", "acme/new") == [{"name": "acme/new", "path": str(served.models / "acme/new")}]
    wait_until(lambda: list(stored()) == ["acme/chat"])


def test_the_first_run_pulls_and_chats_without_a_server(user, play):
    user.hub.models["acme/chat"], user.hub.stall_at = files_of(play.folder), "openvino_model.bin"
    with user.terminal("run", "acme/chat") as terminal:
        terminal.wait_for("% |")
        user.hub.go_on.set()
        terminal.wait_for(">>> Send a message")
        assert "% |" not in "".join(terminal.lines)
        assert terminal.enter(play.cue("text")) == [REPLIES["text"], ""]
        (loaded,) = user.json("ps")
        terminal.type(CTRL_C)
        wait_until(lambda: "Ctrl-D or /bye leaves the chat." in terminal.lines)
        terminal.wait_for(">>> Send a message")
        terminal.enter("/clear")
        terminal.type(play.cue("long") + "\r")
        wait_until(lambda: "100 101 102" in "".join(terminal.lines))
        terminal.type(CTRL_C)  # a signal this time, which its own server and worker get too
        terminal.wait_for(">>> Send a message")
        assert "Stopped." in terminal.lines and is_running(loaded["process"])
        terminal.enter("/clear")
        assert terminal.enter(play.cue("answer"))[-2].endswith(script.ANSWER)
        terminal.type("/bye\r")
        assert terminal.end() == 0 and b"Traceback" not in terminal.received
    assert not is_running(loaded["process"]) and not list(user.home.glob("cache/ovms-py/running/*"))
    assert (user.models / "acme/chat/openvino_model.xml").exists() and not (user.home / "models").exists()


def test_the_verbs_and_the_flags_mention_each_other_s_copy(user):
    user.hub.models |= {"acme/one": dict(READY), "acme/two": READY}
    assert "already in" not in user.run("pull", "acme/one").stderr
    assert f"acme/one is already in {user.models}" in user.run("--pull", "--source_model", "acme/one").stderr
    shutil.copytree(user.home / "models/acme/one", user.home / "models/acme/two")
    assert f"acme/two is already in {user.home / 'models'}" in user.run("pull", "acme/two").stderr
    assert "is up to date" in user.run("pull", "one").stdout
    user.hub.models["acme/one"]["openvino_model.bin"] = b"newer"
    user.run("pull", "acme/one")
    assert (user.models / "acme/one/openvino_model.bin").read_bytes() == b"newer"
    assert "Did you mean acme/two?" in user.run("run", "acme/twoo", "Hi", status=1).stderr


def test_a_name_without_a_tag_keeps_its_gguf_file(user):
    files = user.hub.models["acme/chat"] = {f"{tag}.gguf": stand_in(tag.encode()) for tag in ("Q4_K_M", "Q8_0", "F16")}
    user.run("pull", "acme/chat:Q8_0")
    user.run("pull", "acme/chat:F16")
    assert "Q8_0.gguf" in (user.models / "acme/chat/graph.pbtxt").read_text()
    files["Q8_0.gguf"] = stand_in(b"newer")
    user.run("pull", "acme/chat")
    assert user.hub.downloads == ["Q8_0.gguf", "F16.gguf", "Q8_0.gguf"]
