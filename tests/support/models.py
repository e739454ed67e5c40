"""The real models that tests use, pulled once into the checkout's repository."""

import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REPOSITORY = ROOT / "models"
TESTED = tomllib.loads((REPOSITORY / "tested.toml").read_text(encoding="utf-8"))
COMMAND = [sys.executable, "-m", "ovms_py"]


def pulled(role):
    """The folder of the model that models/tested.toml lists under `role`."""
    folder = REPOSITORY / TESTED[role]
    if not (folder / "openvino_model.xml").exists():
        flags = ["--pull", "--source_model", TESTED[role], "--model_repository_path", str(REPOSITORY)]
        subprocess.run([*COMMAND, *flags], check=True)
    return folder
