"""What Kokoro needs from its makers' packages: misaki's lexicons, and kokoro's code to load PyTorch weights.

They are unpacked in the cache folder without their dependencies, which take gigabytes and do not suit every Python.
"""

import shutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest import mock

from ovms_py.model_files.layout import LEXICONS
from ovms_py.packages import installer

VOICES = "voices"
VOICE_SHAPE = (510, 1, 256)  # a style for each number of phonemes, in float32
LICENCE = "data/LICENSE"  # of the lexicons

_RELEASE = "0.9.4"  # of both


def code(name: str) -> Path:
    """The folder that holds the package kokoro, for the model `name`."""
    return installer.unpacked(name, "kokoro", _RELEASE)


def add_lexicons(model: Path, name: str) -> None:
    """With their licence."""
    misaki = installer.unpacked(name, "misaki", _RELEASE)
    (model / "data").mkdir(parents=True, exist_ok=True)
    for lexicon in LEXICONS:
        shutil.copyfile(misaki / "misaki" / lexicon, model / lexicon)
    shutil.copyfile(next(misaki.glob("misaki-*.dist-info/licenses/LICENSE")), model / LICENCE)


def model_class() -> Any:
    """KModel, in a process that has the package on its path. Its log and its reading of text are left out."""
    for unused in ("loguru", "kokoro.pipeline"):
        sys.modules.setdefault(unused, mock.Mock(__spec__=ModuleSpec(unused, None)))
    from kokoro import KModel

    return KModel
