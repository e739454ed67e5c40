"""Runs tests with the lowest release of each dependency that pyproject.toml allows.

Arguments go on to pytest, in place of the default tests. Those that need PyTorch or an SDK may not run, as these ask
for newer releases.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement

from scripts.support.checkout import ROOT, python_in
from scripts.support.command import ScriptError, argument_parser, run

# Between them, they use every dependency.
DEFAULT_TESTS = (
    "tests/end_to_end/test_client_requests.py::test_a_request",
    "tests/end_to_end/test_gguf.py::test_an_ollama_blob_is_served_with_grammars_and_logits_and_its_folder_is_left_alone",
    "tests/end_to_end/test_verbs.py::test_the_first_run_pulls_and_chats_without_a_server",
    "tests/io_processing/test_validation.py",
    "tests/ovms_py/api/http/test_form.py",
    "tests/ovms_py/api/test_app.py",
    "tests/ovms_py/images/test_picture.py",
    "tests/ovms_py/repository/config",
    "tests/ovms_py/repository/pull/test_hub.py",
    "tests/ovms_py/serving/test_metrics.py",
    "tests/ovms_py/speech",
)


def main(argv: Sequence[str]) -> int:
    _, tests = argument_parser("check lowest", __doc__).parse_known_args(argv)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pins = [lowest(Requirement(each)) for each in project["dependencies"] + project["optional-dependencies"]["speech"]]
    pytest = ["-m", "pytest", "-q", *(tests or DEFAULT_TESTS)]
    # The fixtures pull and build their models first, here: transformers does not import with the lowest releases.
    if subprocess.run([sys.executable, *pytest, "--setup-only"], cwd=ROOT, stdout=subprocess.DEVNULL).returncode:
        raise ScriptError("The tests cannot be set up even with this environment's releases. Run them here first.")
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(scratch, symlinks=os.name != "nt")
        python = python_in(Path(scratch))
        install = [sys.executable, "-m", "pip", "--python", str(python), "install", "--quiet", "--no-compile"]
        if subprocess.run([*install, "--editable", str(ROOT), *pins]).returncode:
            raise ScriptError("The lowest releases cannot be installed together. pip gives the cause above.")
        # The tests' own tools come from this environment, which is searched last.
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": scratch}))
        (packages / "tools.pth").write_text(sysconfig.get_path("purelib"))
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run([str(python), *pytest], cwd=ROOT, env=environment).returncode


def lowest(requirement: Requirement) -> str:
    """The requirement, pinned to its lower bound."""
    bounds = [each.version for each in requirement.specifier if each.operator in (">=", "~=", "==")]
    if not bounds:
        raise ScriptError(f"pyproject.toml gives {requirement.name} no lower bound.")
    return f"{requirement.name}=={bounds[0]}" + (f"; {requirement.marker}" if requirement.marker else "")


if __name__ == "__main__":
    run(main)
