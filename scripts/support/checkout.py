"""How a command starts: in the checkout's own Python environment, which is made on first use.

Any Python may be running this, so it needs only the standard library.
"""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"ovms_py needs Python 3.11 or newer, and {sys.executable} is {sys.version.split()[0]}.")

import hashlib
import os
import signal
import subprocess
import venv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]


def launch(module: str, *arguments: str, extras: Sequence[str] = ("export", "dev")) -> NoReturn:
    """Run `module` with `arguments` and then the command's own, in place of this process so that signals reach it."""
    python = _prepare(extras)
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    # Not a change of folder, so that relative paths in the arguments keep their meaning.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [str(python), "-m", module, *arguments, *sys.argv[1:]]
    if os.name != "nt":
        os.execv(python, command)
    sys.exit(_wait_for(command))  # Windows' exec returns to the shell at once


def subcommand(modules: Mapping[str, str]) -> str | None:
    """Take the first argument off the command line if it names one of `modules`, and give that module."""
    return modules[sys.argv.pop(1)] if sys.argv[1:] and sys.argv[1] in modules else None


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _wait_for(command: Sequence[str]) -> int:
    """Ctrl-C and Ctrl-Break reach every process of the console, and the child needs time to stop."""
    keys = [number for number in signal.Signals if number.name in ("SIGINT", "SIGBREAK")]
    handlers = {number: signal.signal(number, lambda *_: None) for number in keys}
    try:
        return subprocess.run(command).returncode
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _prepare(extras: Sequence[str]) -> Path:
    """The Python of .venv, with the project and `extras` installed as pyproject.toml now asks."""
    folder = ROOT / ".venv"
    python = python_in(folder)
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamps = {stamp.stem: stamp.read_text() for stamp in folder.glob("*.installed")}
    if digest in stamps.values() and all(stamps.get(extra) == digest for extra in extras):
        return python
    # An exporter that is there is kept in step, since a conversion would use it whatever its version.
    extras = sorted({*extras, *({"export"} & stamps.keys())})
    print(f"Installing into {folder}. The first time, this takes a few minutes.", file=sys.stderr, flush=True)
    if not python.with_name("pip" + python.suffix).exists():
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    project = f".[{','.join(extras)}]" if extras else "."
    install = [str(python), "-m", "pip", "install", "--no-compile", "--editable", project]
    if subprocess.run(install, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit("The installation failed. pip gives the cause above.")
    # The checkout's path is written in UTF-8. Python 3.11 reads it in Windows' code page, and may then fail to start.
    for path_file in folder.glob("Lib/site-packages/*ovms_py.pth"):
        path_file.write_text(os.path.relpath(ROOT, path_file.parent), encoding="ascii")
    for part in ("server", *extras):
        (folder / f"{part}.installed").write_text(digest)
    return python
