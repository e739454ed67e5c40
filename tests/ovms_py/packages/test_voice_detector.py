"""Where a load finds the voice detector. The real pip reads an index of made-up wheels."""

import shlex
import subprocess
import sys

import pytest

from ovms_py.engine.link import cause
from ovms_py.errors import SetupError
from ovms_py.model_files.layout import VOICE_DETECTOR
from ovms_py.packages import installer
from ovms_py.packages.voice_detector import PACKAGE, RELEASE, find_for
from scripts.support.checkout import ROOT
from tests.support.wheels import use_index


@pytest.fixture(autouse=True)
def add_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(installer, "cache", lambda: tmp_path / "my cache")
    return use_index(tmp_path, monkeypatch)


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def test_the_models_own_comes_first_and_then_an_installed_package_of_that_release(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for release in (RELEASE, "99"):
        write(tmp_path / release / PACKAGE / VOICE_DETECTOR, release)
        write(tmp_path / release / f"{PACKAGE}-{release}.dist-info/licenses/LICENSE", "")
        monkeypatch.syspath_prepend(tmp_path / release)
    assert find_for(tmp_path / "model").read_text() == RELEASE
    write(tmp_path / "model" / VOICE_DETECTOR, "its own")
    assert find_for(tmp_path / "model").read_text() == "its own"


@pytest.mark.slow
@pytest.mark.parametrize("is_offline", [False, True])
def test_it_is_fetched_without_pytorch_or_the_error_says_how(tmp_path, monkeypatch, add_wheel, is_offline):
    monkeypatch.setattr("ovms_py.packages.voice_detector._installed", lambda: None)
    add_wheel(PACKAGE, RELEASE, "torch", files={VOICE_DETECTOR: "fetched"})
    if is_offline:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(SetupError, match="It can be copied there") as refusal:
            find_for(tmp_path / "model")
        command = cause(refusal.value).partition("try again: ")[2]  # as the worker reports it
        subprocess.run(command if sys.platform == "win32" else shlex.split(command), check=True)
    file = find_for(tmp_path / "model")
    assert file.read_text() == "fetched" and file.is_relative_to(installer.cache())
    assert not (tmp_path / "model").exists()


def test_the_image_has_that_release():
    assert f"--no-deps {PACKAGE}=={RELEASE}\n" in (ROOT / "scripts/deploy/Dockerfile").read_text(encoding="utf-8")
