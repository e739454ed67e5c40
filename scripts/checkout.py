"""The checkout's own Python environment, made on first use. This module needs only the standard library."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def prepare(*extras: str) -> Path:
    """The Python of .venv, with the project and `extras` installed as pyproject.toml now asks."""
    if sys.version_info < (3, 11):  # noqa: UP036  (any Python may be running this)
        sys.exit(f"ovms_py needs Python 3.11 or newer, and {sys.executable} is {sys.version.split()[0]}.")
    folder = ROOT / ".venv"
    python = python_in(folder)
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamps = [folder / f"{extra}.installed" for extra in extras]
    if all(stamp.exists() and stamp.read_text() == digest for stamp in stamps):
        return python
    print(f"Installing into {folder}. The first time, this takes a few minutes.", file=sys.stderr, flush=True)
    if not python.with_name("pip" + python.suffix).exists():
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    install = [str(python), "-m", "pip", "install", "--editable", f".[{','.join(extras)}]"]
    if subprocess.run(install, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit("The installation failed. pip gives the cause above.")
    for stamp in stamps:
        stamp.write_text(digest)
    return python


def become(python: Path, *arguments: str) -> NoReturn:
    """Run `python` in place of this process, so that signals reach it."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    if os.name == "nt":  # whose exec returns to the shell at once
        sys.exit(subprocess.run([python, *arguments]).returncode)
    os.execv(python, [str(python), *arguments])
