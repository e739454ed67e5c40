"""Setting up another transformers with the real pip, from made-up wheels in a folder."""

import importlib.metadata
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovms_py.errors import SetupError
from ovms_py.packages import installer
from ovms_py.repository.export.conversion import Bounds
from ovms_py.repository.export.environment import releases
from ovms_py.repository.export.stages import environment_with
from tests.support.wheels import use_index

OLD = Bounds("1.0", "1.5")


@pytest.fixture(autouse=True)
def wheels(tmp_path, monkeypatch):
    add = use_index(tmp_path, monkeypatch)
    others = [(name, importlib.metadata.version(name)) for name in ("numpy", "huggingface_hub")]
    for name, version in [("transformers", "1.4"), ("transformers", "1.6"), *others]:
        add(name, version)


def test_the_installed_release_is_used_where_it_will_do(tmp_path):
    assert releases.provide("m", Bounds("4.0")) is None
    assert not (tmp_path / "my cache").exists()


def test_racing_pulls_share_one_folder_that_only_the_exporter_sees(monkeypatch):
    def watched(command, scratch, activity):
        install(command, scratch, activity)
        made.append((scratch, next(scratch.rglob("transformers/__init__.py")).stat().st_ino))

    install, made = installer.run, []
    monkeypatch.setattr(installer, "run", watched)
    installed, cache = importlib.metadata.version("transformers"), installer.cache()
    (cache / ".of-a-killed-pull/packages").mkdir(parents=True)
    with ThreadPoolExecutor() as pool:
        [folder] = set(pool.map(releases.provide, "ab", (OLD, OLD)))
    assert list(cache.iterdir()) == [folder] and not (folder / "numpy").exists()
    # On Windows a path has at most 260 characters, and a renamed file keeps the private ACL of pip's folder.
    [(scratch, inode)] = made
    assert len(str(scratch / "pip-target-12345678/lib/python")) <= len(str(folder)) + 12
    assert (folder / "transformers/__init__.py").stat().st_ino != inode
    code = "import transformers; print(transformers.made_up)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment_with(folder)).strip() == b"1.4"
    assert importlib.metadata.version("transformers") == installed
    assert releases.provide("another", Bounds("1.2", "2.0")) == folder


@pytest.mark.skipif(os.name == "nt", reason="splits the command as a POSIX shell does")
def test_offline_the_printed_command_does_the_job(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(SetupError, match="HF_HUB_OFFLINE") as refusal:
        releases.provide("m", OLD)
    subprocess.run(shlex.split(str(refusal.value).splitlines()[1]), check=True, capture_output=True)
    assert (releases.provide("m", OLD) / "transformers-1.4.dist-info").is_dir()


def test_a_failed_installation_gives_its_cause_and_leaves_nothing(tmp_path):
    with pytest.raises(SetupError, match=r"(?s)No matching distribution.*pip install"):
        releases.provide("m", Bounds("2.0", "2.1"))
    assert not (tmp_path / "my cache").exists()
