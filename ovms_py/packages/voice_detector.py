"""The file of Silero VAD, from its makers' package. That cannot be a dependency, as it requires PyTorch."""

import importlib.metadata
import shutil
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.model_files.layout import VOICE_DETECTOR
from ovms_py.packages import installer

PACKAGE, RELEASE = "silero_vad", "6.3"
# By their places in a model's folder, those in the package's.
FILES = {
    VOICE_DETECTOR: f"{PACKAGE}/{VOICE_DETECTOR}",
    "data/LICENSE": f"{PACKAGE}-{RELEASE}.dist-info/licenses/LICENSE",
}


def add_to(model: Path, name: str) -> None:
    """With its licence, so that the folder can be served on any machine, without a network."""
    package = _package(name)
    (model / "data").mkdir(parents=True, exist_ok=True)
    for target, source in FILES.items():
        shutil.copyfile(package / source, model / target)


def find_for(model: Path) -> Path:
    """Another program's export lacks it, and is never written to. Raises SetupError."""
    if (model / VOICE_DETECTOR).is_file():
        return model / VOICE_DETECTOR
    try:
        return _package("the model") / FILES[VOICE_DETECTOR]
    except installer.NotInstalled as error:
        raise SetupError(
            f"The voice detector {VOICE_DETECTOR} is not in {model}. It can be copied there from any Whisper that "
            f"`ovms-py pull` has made. Without it, {error}"
        ) from None


def _package(name: str) -> Path:
    return _installed() or installer.unpacked(name, PACKAGE, RELEASE)


def _installed() -> Path | None:
    """Only this release, whose model the thresholds for speech were chosen on."""
    folders = (Path(str(each.locate_file(""))) for each in importlib.metadata.distributions(name=PACKAGE))
    return next((folder for folder in folders if all((folder / file).is_file() for file in FILES.values())), None)
