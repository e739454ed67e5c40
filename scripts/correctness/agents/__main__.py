"""Installs coding agents from npm, and runs each by its recipe in docs/clients.md against a playback model.

The conversation has tool calls, an image, a second turn and a prompt that is too long. The agents and
their install scripts run only in a namespace that has no network but loopback, with an empty home folder, a clean
environment and a dummy key. It needs Linux, npm, unshare and ip.
"""

import os
import shutil
import subprocess
import sys
from argparse import SUPPRESS
from collections.abc import Sequence
from pathlib import Path

from scripts.correctness.agents.conversation import build_model, converse
from scripts.correctness.agents.programs import AGENTS, SCRATCH
from scripts.support.checkout import ROOT
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.processes import UNSHARE, is_unshared


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("check agents", __doc__)
    parser.add_argument("--only", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--latest", action="store_true", help="take the newest versions, not those last checked")
    parser.add_argument("--programs", type=Path, default=ROOT / ".results/agents", help="the folder to install into")
    parser.add_argument("--inside", action="store_true", help=SUPPRESS)
    given = parser.parse_args(argv)
    if missing := [tool for tool in ("node", "npm", "unshare", "ip", "mount") if not shutil.which(tool)]:
        raise ScriptError(f"This check needs {', '.join(missing)}.")
    if given.inside:
        return _check(given.only, given.programs.resolve())
    if subprocess.run([*UNSHARE, "true"]).returncode:
        raise ScriptError("This system lets you make no namespaces, and the agents are not run without one.")
    packages = [f"{AGENTS[key].package}@{'latest' if given.latest else AGENTS[key].version}" for key in given.only]
    _succeed("npm", "install", "--prefix", given.programs, "--ignore-scripts", "--no-audit", "--no-fund", *packages)
    build_model()  # which may have to download a tokenizer
    return subprocess.run([*UNSHARE, sys.executable, "-m", str(__package__), *argv, "--inside"]).returncode


def _check(keys: Sequence[str], programs: Path) -> int:
    if not is_unshared():
        raise ScriptError("This is not a namespace with loopback only, so no agent is run.")
    _succeed("ip", "link", "set", "lo", "up")
    SCRATCH.mkdir(exist_ok=True)
    _succeed("mount", "-t", "tmpfs", "scratch", SCRATCH)
    node = Path(str(shutil.which("node"))).parent
    path = os.pathsep.join(map(str, [programs / "node_modules/.bin", node, "/usr/bin", "/bin"]))
    packages = [AGENTS[key].package for key in keys]
    npm = str(shutil.which("npm"))
    _succeed(npm, "rebuild", "--prefix", programs, *packages, env={"PATH": path, "HOME": str(SCRATCH)})
    model, failures = build_model(), 0
    for key in keys:
        print(key, flush=True)
        try:
            for success in converse(key, model, path):
                print(f"  ok: {success}", flush=True)
        except ScriptError as error:
            print(f"  FAILED: {error}", flush=True)
            failures += 1
    return 1 if failures else 0


def _succeed(*command: str | Path, env: dict[str, str] | None = None) -> None:
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise ScriptError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


if __name__ == "__main__":
    run(main)
