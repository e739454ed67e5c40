"""Runs Neovim's Minuet, LlamaIndex, Home Assistant and its Wyoming bridge by their recipes in the docs, on real models.

Install the apps yourself, and name those to run. They run in a namespace that has no network but loopback, with an
empty home folder. It needs Linux, unshare and ip.
"""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import httpx

from scripts.correctness.agents.recipes import VOICE_GUIDE, VOICE_MODELS, section
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.launcher import serve
from scripts.support.processes import UNSHARE, clean_environment, is_unshared, wait_until
from scripts.support.tested_models import TESTED, pulled

_HERE, _ROLES, _KEY = Path(__file__).parent, ("granite", "embeddings", "rerank"), "unused"
_BRIDGE_PORT = 10300  # the recipe's, which is free in the namespace
_CODE = "def area(width, height):\n    resu\n    return result\n"
_NOTES = {
    "garden.txt": "The roses are pruned in March, and the lawn is mown on Sundays. " * 60,
    "house.txt": "The boiler is serviced in autumn. " * 60 + "The spare key is under the blue flowerpot.",
}


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("check apps", __doc__)
    parser.add_argument("--minuet", type=Path, metavar="FOLDER", help="the plug-in; nvim and curl must be on the PATH")
    parser.add_argument("--llama-index", type=Path, metavar="PYTHON", help="one with the recipe's packages")
    parser.add_argument("--home-assistant", type=Path, metavar="PYTHON", help="one with those in home_assistant.py")
    parser.add_argument("--wyoming", type=Path, metavar="PYTHON", help="one with wyoming-openai")
    apps = {name: path.absolute() for name, path in vars(parser.parse_args(argv)).items() if path}
    if not apps:
        parser.error("name at least one app")
    roles = {TESTED[role]: role for role in _ROLES} | (VOICE_MODELS if "wyoming" in apps else {})
    models = [{"config": {"name": name, "base_path": str(pulled(role))}} for name, role in roles.items()]
    checks = _APPS | {"wyoming": partial(_wyoming, home_assistant=apps.get("home_assistant"))}
    if not is_unshared():
        return subprocess.run([*UNSHARE, sys.executable, "-m", str(__package__), *argv]).returncode
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        (config := Path(scratch, "config.json")).write_text(json.dumps({"model_config_list": models}))
        with serve("--config_path", config, "--load_on_demand", env=clean_environment() | {"API_KEY": _KEY}) as server:
            for name, path in apps.items():
                (home := Path(scratch, name)).mkdir()
                try:
                    print(f"{name} ok: {checks[name](path, home, server.url)}", flush=True)
                except ScriptError as error:
                    print(f"{name} FAILED: {error}\n{server.log[-800:]}", flush=True)
                    failures += 1
    return 1 if failures else 0


def _minuet(plugin: Path, home: Path, url: str) -> str:
    (home / "init.lua").write_text(_snippet("An editor: Neovim with Minuet", "lua", url))
    (home / "area.py").write_text(_CODE)
    setup = ["--cmd", f"set runtimepath+={plugin}", "-u", "init.lua"]
    _output(home, "nvim", "--headless", *setup, "area.py", "-S", _HERE / "typist.lua")
    return _expect(r"result = (width \* height|height \* width)\n    return result\n\Z", (home / "area.py").read_text())


def _llama_index(python: Path, home: Path, url: str) -> str:
    (home / "notes").mkdir()
    for name, text in _NOTES.items():
        (home / "notes" / name).write_text(text)
    return _expect("flowerpot", _output(home, python, "-c", _snippet("A RAG stack: LlamaIndex", "python", url)))


def _home_assistant(python: Path, home: Path, url: str) -> str:
    return _output(home, python, _HERE / "home_assistant.py", "ollama", url, _KEY, TESTED["granite"])


def _wyoming(python: Path, home: Path, url: str, home_assistant: Path | None) -> str:
    recipe = section("Home Assistant", url, VOICE_GUIDE).replace("\\\n", "")
    arguments = shlex.split(recipe.partition("\npython ")[2].partition("\n")[0])
    with subprocess.Popen(
        [python, *arguments], cwd=home, env={"STT_OPENAI_KEY": _KEY, "TTS_OPENAI_KEY": _KEY}
    ) as bridge:
        try:
            wait_until(lambda: bridge.poll() is not None or _bridge_listens())
            report = _output(home, python, _HERE / "wyoming_client.py", f"tcp://127.0.0.1:{_BRIDGE_PORT}").strip()
            if not home_assistant:
                return report
            answer = _output(home, home_assistant, _HERE / "home_assistant.py", "wyoming", str(_BRIDGE_PORT))
        finally:
            bridge.kill()
    sound, key = {"file": (home / "answer.wav").read_bytes()}, {"Authorization": f"Bearer {_KEY}"}
    heard = httpx.post(f"{url}/v1/audio/transcriptions", files=sound, headers=key, timeout=300, trust_env=False).text
    return f"{report}. Home Assistant switched the lamp, and said " + _expect(f"(?i){re.escape(answer.strip())}", heard)


def _bridge_listens() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", _BRIDGE_PORT)) == 0


_APPS = {"minuet": _minuet, "llama_index": _llama_index, "home_assistant": _home_assistant}


def _snippet(heading: str, language: str, url: str) -> str:
    return section(heading, url).partition(f"```{language}\n")[2].partition("```")[0]


def _output(home: Path, *command: str | Path) -> str:
    env = {"PATH": os.environ["PATH"], "HOME": str(home)}
    done = subprocess.run(command, cwd=home, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise ScriptError(f"{command[0]} failed:\n{done.stdout}{done.stderr[-4000:]}")
    return done.stdout


def _expect(pattern: str, text: str) -> str:
    if not re.search(pattern, text):
        raise ScriptError(f"{text!r} does not match {pattern!r}")
    return repr(text)


if __name__ == "__main__":
    run(main)
