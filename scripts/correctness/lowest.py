"""Runs tests against servers that have the lowest release of each dependency that pyproject.toml allows.

The tests and their clients stay in the checkout's environment. Arguments go on to pytest, in place of the default tests.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
import venv
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement

from scripts.support.checkout import ROOT, python_in
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.tested_models import SERVER_PYTHON

DEFAULT_TESTS = ("tests/end_to_end/api",)


def main(argv: Sequence[str]) -> int:
    _, tests = argument_parser("check lowest", __doc__).parse_known_args(argv)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pins = [lowest(Requirement(each)) for each in project["dependencies"]]
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(scratch, symlinks=os.name != "nt")
        python = python_in(Path(scratch))
        install = [sys.executable, "-m", "pip", "--python", str(python), "install", "--quiet", "--no-compile"]
        if subprocess.run([*install, "--editable", str(ROOT), *pins]).returncode:
            raise ScriptError("The lowest releases cannot be installed together. pip gives the cause above.")
        pytest = [sys.executable, "-m", "pytest", *(tests or DEFAULT_TESTS)]
        return subprocess.run(pytest, cwd=ROOT, env=os.environ | {SERVER_PYTHON: str(python)}).returncode


def lowest(requirement: Requirement) -> str:
    """The requirement, pinned to its lower bound."""
    bounds = [each.version for each in requirement.specifier if each.operator in (">=", "~=", "==")]
    if not bounds:
        raise ScriptError(f"pyproject.toml gives {requirement.name} no lower bound.")
    return f"{requirement.name}=={bounds[0]}" + (f"; {requirement.marker}" if requirement.marker else "")


if __name__ == "__main__":
    run(main)
