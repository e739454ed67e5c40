"""Installs ovms-py as a user would, in a new environment outside the checkout, and serves a model with it.

With --convert the model comes from the real hub, so the exporter is set up too, in an empty cache folder.
"""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import venv
from collections.abc import Sequence
from pathlib import Path

from scripts.support.checkout import ROOT, python_in
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.launcher import MODEL, Server, serve
from scripts.support.mock_hub import files_of, running_hub
from scripts.support.processes import clean_environment
from scripts.support.tested_models import pulled

CONVERTED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKAGES = ("ovms_py", "io_processing")
TOOL = {"type": "function", "function": {"name": "get_time", "parameters": {"type": "object", "properties": {}}}}


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("check wheel", __doc__)
    parser.add_argument("--git", action="store_true", help="install the last commit by its git URL, not a wheel")
    parser.add_argument("--model_path", type=Path, help="(default: SmolLM2-135M)")
    parser.add_argument("--convert", action="store_true", help="convert SmolLM2-135M, which takes minutes and 2 GB")
    given = parser.parse_args(argv)
    model = (given.model_path or pulled("small")).resolve()
    require(model.is_dir(), f"{model} does not exist.")
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        python = install(Path(scratch), from_git=given.git)
        check_contents(python, from_git=given.git)
        # The hub's client is newer here than beside transformers, so the model comes by way of a pull.
        with running_hub(Path(scratch, "hub")) as hub:
            hub.models[MODEL] = files_of(model)
            with serve("--source_model", MODEL, command=[python.with_name("ovms-py")], env=hub.env) as server:
                check_serving(server)
        if given.convert:
            convert_and_serve(python, Path(scratch))
            check_contents(python, from_git=given.git)
        check_speech_extra(python)
    print("The installed package pulls and serves a model without torch, and says how to add speech.")
    return 0


def install(scratch: Path, *, from_git: bool) -> Path:
    venv.create(scratch / "env", with_pip=True)
    python = python_in(scratch / "env")
    pip = (python, "-m", "pip", "--quiet")
    if not from_git:
        output_of(*pip, "wheel", "--no-deps", "--wheel-dir", scratch, ROOT)
    output_of(*pip, "install", f"git+{ROOT.as_uri()}" if from_git else next(scratch.glob("*.whl")))
    return python


def check_contents(python: Path, *, from_git: bool) -> None:
    names = {
        package["name"].lower() for package in json.loads(output_of(python, "-m", "pip", "list", "--format", "json"))
    }
    heavy = names & {"torch", "transformers", "optimum", "optimum-intel", "av"}
    require(not heavy, f"Serving must not install {', '.join(sorted(heavy))}.")
    site = Path(output_of(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    listing = ("ls-tree", "-r", "--name-only", "HEAD") if from_git else ("ls-files",)
    expected = output_of("git", "-C", ROOT, *listing, *PACKAGES).splitlines() + [
        f"{name}/py.typed" for name in PACKAGES
    ]
    missing = [name for name in expected if not (site / name).is_file()]
    require(not missing, f"The package lacks {', '.join(missing)}.")


def convert_and_serve(python: Path, scratch: Path) -> None:
    env = clean_environment() | {"XDG_CACHE_HOME": str(scratch / "cache")}
    flags = ("--source_model", CONVERTED, "--model_name", MODEL)
    with serve(*flags, command=[python.with_name("ovms-py")], env=env, seconds=3600) as server:
        print(server.log)
        check_serving(server)
    size = sum(path.stat().st_size for path in (scratch / "cache").glob("ovms-py/*/exporter-*/**/*"))
    print(f"The exporter takes {size / 1e9:.2f} GB.")


def check_speech_extra(python: Path) -> None:
    """The command in the refusal must work as it stands."""
    probe = (python, "-c", "from ovms_py.speech.extra import require_extra; require_extra('whisper')")
    remedy = re.search("`(.+?)`", subprocess.run(probe, capture_output=True, text=True).stderr)
    if not remedy:
        raise ScriptError("Without the speech extra, a speech model is not refused with a remedy.")
    subprocess.run(remedy[1], shell=True, check=True, stdout=subprocess.DEVNULL)
    output_of(*probe)


def check_serving(server: Server) -> None:
    require("<html" in server.http.get("/").text.lower(), "There is no page at /.")
    # A forced call needs the tool prompt, the grammar and the parser together.
    messages = [{"role": "user", "content": "What time is it?"}]
    request: dict[str, object] = {"model": MODEL, "messages": messages, "tools": [TOOL], "tool_choice": "required"}
    request |= {"parallel_tool_calls": False, "temperature": 0, "max_tokens": 64}
    response = server.http.post("/v1/chat/completions", json=request)
    require(response.is_success, f"The chat route answered {response.text}\n{server.log}")
    message = response.json()["choices"][0]["message"]
    called = [call["function"]["name"] for call in message.get("tool_calls") or []]
    require(called == ["get_time"], f"The reply is not a call to get_time: {message}")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ScriptError(complaint)


if __name__ == "__main__":
    run(main)
