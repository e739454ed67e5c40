"""Runs Neovim's Minuet, LlamaIndex and Home Assistant by their recipes in docs/clients.md, on real models.

Install the apps yourself, and name those to run. They run in a namespace that has no network but loopback, with an
empty home folder. It needs Linux, unshare and ip.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from scripts.correctness.agents.recipes import section
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.launcher import serve
from scripts.support.processes import UNSHARE, clean_environment, is_unshared
from scripts.support.tested_models import TESTED, pulled

_HERE, _ROLES, _KEY = Path(__file__).parent, ("granite", "embeddings", "rerank"), "unused"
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
    apps = {name: path.absolute() for name, path in vars(parser.parse_args(argv)).items() if path}
    if not apps:
        parser.error("name at least one app")
    models = [{"config": {"name": TESTED[role], "base_path": str(pulled(role))}} for role in _ROLES]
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
                    print(f"{name} ok: {_APPS[name](path, home, server.url)}", flush=True)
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
    return _output(home, python, _HERE / "home_assistant.py", url, _KEY, TESTED["granite"])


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
