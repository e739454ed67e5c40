"""The official BFCL harness, in an environment of its own because it pins old packages."""

import json
import subprocess
import sys
import tempfile
import venv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scripts.accuracy.cases import Case
from scripts.support.checkout import ROOT, python_in
from scripts.support.command import ScriptError

FOLDER = ROOT / ".venv-bfcl"
PYTHON = python_in(FOLDER)
HARNESS = "bfcl-eval==2026.3.23"
# What it needs in order to call an OpenAI-style server. Its full list would bring PyTorch and a dozen vendors' clients.
REQUIREMENTS = """
    filelock==3.20.0 httpx mpmath==1.3.0 numpy==1.26.4 openai overrides pandas pydantic python-dotenv requests tabulate
    tenacity tqdm tree_sitter==0.21.3 tree-sitter-java==0.21.0 tree-sitter-javascript==0.21.4 typer
""".split()  # noqa: SIM905
# Installed when the category is first run. The second brings PyTorch, and downloads all-MiniLM-L6-v2.
EXTRAS = {"memory_kv": ["rank_bm25==0.2.2"], "memory_vector": ["faiss-cpu==1.11.0", "sentence-transformers"]}


def load_cases(categories: str) -> list[Case]:
    names = categories.replace(",", " ").split()
    if not names:
        raise ScriptError("Name at least one BFCL category.")
    with tempfile.TemporaryDirectory() as folder:
        run_harness({"folder": folder, "categories": names})
        return [Case(**case) for case in json.loads(Path(folder, "cases.json").read_text(encoding="utf-8"))]


def run_harness(job: Mapping[str, Any]) -> None:
    _install([package for category in job.get("ids", ()) for package in EXTRAS.get(category, ())])
    command = [str(PYTHON), "-X", "utf8", "-m", "scripts.accuracy.harness"]
    if subprocess.run(command, input=json.dumps(job), text=True, cwd=ROOT).returncode:
        raise ScriptError("The BFCL harness stopped: see its message above.")


def _install(extras: Sequence[str]) -> None:
    stamp, wanted = FOLDER / "installed.txt", [HARNESS, *REQUIREMENTS, *extras]
    if stamp.exists() and set(stamp.read_text(encoding="utf-8").split()).issuperset(wanted):
        return
    if sys.version_info >= (3, 13):
        raise ScriptError(f"{HARNESS} pins numpy 1.26, which needs Python 3.11 or 3.12.")
    print(f"Installing {', '.join([HARNESS, *extras])} in {FOLDER}", file=sys.stderr)
    venv.create(FOLDER, with_pip=True)
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    for packages in ([*REQUIREMENTS, *extras], ["--no-deps", HARNESS]):
        if subprocess.run([*pip, *packages]).returncode:
            raise ScriptError(f"pip could not install the BFCL harness in {FOLDER}.")
    stamp.write_text("\n".join(wanted), encoding="utf-8")
