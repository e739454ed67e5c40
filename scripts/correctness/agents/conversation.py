"""One agent's conversation with a playback model. It runs inside the namespace."""

import json
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
from PIL import Image

from scripts.correctness.agents import recipes
from scripts.correctness.agents.programs import AGENTS, ALIAS, HOME, NOTE, NOTE_TEXT, PICTURE, SCRATCH, WORK, Agent
from scripts.support import playback
from scripts.support.command import ScriptError
from scripts.support.launcher import Server, serve
from scripts.support.processes import clean_environment, wait_until

ANSWERS = {
    "first": "I have read the note and opened the picture.",
    "second": "I still remember both.",
    "summary": "<summary>The user had a note and a picture read.</summary>",
    "recovered": "There is room again.",
    "lost": "Something never reached my prompt.",
}
TOO_MUCH = "Now overflow the context."  # for the template, which then makes the prompt too long
_TURN_SECONDS = 300
_REQUEST = re.compile(r"POST /v1/.*")


def build_model() -> playback.Playback:
    calls = {f"{key} {place}": call.reply() for key, each in AGENTS.items() for place, call in enumerate(each.calls)}
    return playback.build(calls | ANSWERS, "hermes3", context=recipes.CONTEXT)


def converse(key: str, model: playback.Playback, path: str) -> Iterator[str]:
    """Yields each thing that it has seen work, and raises ScriptError at the first that does not."""
    agent = AGENTS[key]
    _furnish()
    flags = ["--model_path", model.folder, "--model_name", recipes.MODEL, ALIAS, "--tool_parser", "hermes3"]
    flags += ["--chat_template", _template(key, model), "--metrics_enable"]
    with serve(*flags, env=clean_environment() | {"API_KEY": recipes.KEY}) as server:
        server.http.headers["x-api-key"] = recipes.KEY
        session = _Session(agent, server, path)
        session.expect("first", agent.start, "Read note.txt, and look at the picture.")
        yield f"calls {', '.join(call.name for call in agent.calls)}, one of which gives an image"
        with _stalled(server, agent.stall_seconds) if agent.stall_seconds else nullcontext():
            requests = session.expect("second", agent.resume, "Do you remember them?")
        prompt, cached = max((_count(line, "prompt"), _count(line, "cached")) for line in requests)
        session.require(cached > 0.9 * prompt, f"Only {cached} of the second turn's {prompt} tokens were cached.")
        silence = f", after {agent.stall_seconds} s of silence" if agent.stall_seconds else ""
        yield f"takes a second turn with {cached} of {prompt} tokens cached{silence}"
        session.say(agent.resume, TOO_MUCH)
        session.require("context_length_exceeded" in server.log, "No prompt was too long.")
        if agent.overflow_notice:
            session.require(agent.overflow_notice in session.output, "The overflow was taken for another error.")
            yield "recognises a prompt that is too long"
        else:
            session.expect("recovered", agent.resume, "Go on.")
            yield "compacts its history when a prompt is too long"


class _Session:
    def __init__(self, agent: Agent, server: Server, path: str) -> None:
        self._command, self._server = recipes.follow(agent.name, HOME, server.url), server
        self._environment = {"PATH": path, "HOME": str(HOME), "LANG": "C.UTF-8", "TERM": "dumb"}
        self.output = ""

    def say(self, arguments: Sequence[str], message: str) -> list[str]:
        """The lines that the server logs meanwhile."""
        logged, transcript = len(self._server.log), SCRATCH / "output"
        # To a file: a pipe would stay open for as long as any helper that the agent leaves behind.
        with transcript.open("w") as output, suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [*self._command, *arguments, message],
                cwd=WORK,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=_TURN_SECONDS,
            )
        self.output = transcript.read_text(errors="replace")
        return [line[0] for line in _REQUEST.finditer(self._server.log, logged)]

    def expect(self, answer: str, arguments: Sequence[str], message: str) -> list[str]:
        requests = self.say(arguments, message)
        self.require(ANSWERS[answer] in self.output, f"{message!r} was not answered with {ANSWERS[answer]!r}.")
        failed = [line for line in requests if "reason=" in line and "context_length_exceeded" not in line]
        self.require(not failed, f"A request was refused or given up: {failed}")
        return requests

    def require(self, condition: bool, complaint: str) -> None:
        if not condition:
            raise ScriptError(
                f"{complaint}\nThe agent:\n{self.output[-3000:]}\nThe server:\n{self._server.log[-3000:]}"
            )


def _furnish() -> None:
    for folder in (HOME, WORK):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    NOTE.write_text(NOTE_TEXT)
    Image.radial_gradient("L").save(PICTURE)


def _template(key: str, model: playback.Playback) -> Path:
    calls = AGENTS[key].calls
    cues = {f"call {place}": model.cue(f"{key} {place}") for place in range(len(calls))}
    plot = {
        "cues": cues | {name: model.cue(name) for name in ANSWERS},
        "proofs": [call.proof for call in calls],
        "first": ANSWERS["first"],
        "summary": re.sub("<.*?>", "", ANSWERS["summary"]),
        "too_much": TOO_MUCH,
        "context": recipes.CONTEXT,
    }
    template = SCRATCH / "template.jinja"
    director = Path(__file__).with_name("director.jinja").read_text(encoding="utf-8")
    template.write_text(f"{{%- set plot = {json.dumps(plot)} -%}}{director}", encoding="utf-8")
    return template


@contextmanager
def _stalled(server: Server, seconds: int) -> Iterator[None]:
    """The engine is silent for this long after the next request, as in a long prefill."""

    def resume_later() -> None:
        wait_until(lambda: is_over.is_set() or server.metric("ovms_current_graphs"), _TURN_SECONDS)
        is_over.wait(seconds)
        worker.resume()

    worker, is_over = psutil.Process(server.workers(recipes.MODEL)[-1]), threading.Event()
    worker.suspend()
    waiting = threading.Thread(target=resume_later)
    waiting.start()
    try:
        yield
    finally:
        is_over.set()
        waiting.join()


def _count(line: str, name: str) -> int:
    return int(found[1]) if (found := re.search(rf"\b{name}=(\d+)", line)) else 0
