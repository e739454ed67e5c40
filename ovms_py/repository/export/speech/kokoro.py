"""What Kokoro needs from its makers' packages: misaki's lexicons, and kokoro's code to load PyTorch weights.

They are unpacked in the cache folder without their dependencies, which take gigabytes and do not suit every Python.
"""

import os
import shlex
import shutil
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest import mock

from ovms_py.errors import SetupError
from ovms_py.model_files.filesystem import discard, make_scratch_folder, remove_tree
from ovms_py.model_files.layout import LEXICONS
from ovms_py.repository.export import installer
from ovms_py.repository.paths import locked

VOICES = "voices"
VOICE_SHAPE = (510, 1, 256)  # a style for each number of phonemes, in float32
LICENCE = "data/LICENSE"  # of the lexicons

_RELEASE = "0.9.4"  # of both


def provide(name: str, package: str) -> Path:
    """The folder that holds the package, for the model `name`."""
    folder, need = installer.cache() / f"{package}-{_RELEASE}", f"{name} needs the package {package}"
    metadata = f"{folder.name}.dist-info"  # is copied last, as it marks the folder as whole
    if (folder / metadata).exists():
        return folder
    installer.require_permission(need)
    try:
        installer.require_network()
        with locked(folder, "pull that sets up"):
            if not (folder / metadata).exists():
                remove_tree(folder)
                scratch = make_scratch_folder(folder.parent, f"{package}.")
                try:
                    installer.run(_command(package, scratch / "new"), scratch, f"fetching {package}")
                    for part in (package, metadata):  # a rename would keep the ACL of pip's private folder
                        shutil.copytree(scratch / "new" / part, folder / part)
                finally:
                    discard(scratch)
    except (OSError, SetupError) as error:
        quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
        raise installer.NotInstalled(
            f"{need}, which cannot be fetched: {str(error).rstrip('.')}. "
            f"Run this where there is a network, then pull again:\n{quote(_command(package, folder))}"
        ) from None
    return folder


def _command(package: str, folder: Path) -> list[str]:
    # They are pure Python, but say that they end at 3.12.
    return installer.command("--target", folder, "--no-deps", "--python-version", "3.12", f"{package}=={_RELEASE}")


def add_lexicons(misaki: Path, model: Path) -> None:
    """With their licence. `misaki` is the folder that `provide` gives."""
    (model / "data").mkdir(parents=True, exist_ok=True)
    for name in LEXICONS:
        shutil.copyfile(misaki / "misaki" / name, model / name)
    shutil.copyfile(next(misaki.glob("misaki-*.dist-info/licenses/LICENSE")), model / LICENCE)


def model_class() -> Any:
    """KModel, in a process that has the package on its path. Its log and its reading of text are left out."""
    for unused in ("loguru", "kokoro.pipeline"):
        sys.modules.setdefault(unused, mock.Mock(__spec__=ModuleSpec(unused, None)))
    from kokoro import KModel

    return KModel
