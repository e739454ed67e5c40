import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from ovms_py.engine.genai import compile_cache, devices
from ovms_py.engine.genai.loading import load_backend
from ovms_py.engine.protocol import Load
from ovms_py.kinds import EMBEDDINGS
from ovms_py.settings import ModelSettings
from tests.support.engine import plan_of
from tests.support.miniatures import miniature


@pytest.fixture
def home(monkeypatch, tmp_path):
    """The CPU counts as an accelerator, and the disk has room."""
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**12))
    monkeypatch.setattr(compile_cache, "user_cache", lambda: tmp_path / "user")
    monkeypatch.setattr(devices, "accelerators", lambda device: [device])
    return tmp_path / "user/compiled"


def embedder(**settings):
    return ModelSettings("m", miniature("qwen3-embedder"), EMBEDDINGS, "CPU", enable_device_check=False, **settings)


def test_a_second_load_reads_what_the_first_compiled(home):
    def load():
        load_backend(Load.alone(embedder()))
        return {blob: blob.stat().st_mtime_ns for blob in home.glob("*/*.blob")}

    first = load()
    assert len(first) == 1 and load() == first


def test_a_cpu_keeps_nothing():
    assert "CACHE_DIR" not in plan_of(embedder()).properties


def test_the_users_folder_is_used_with_other_settings_kept_apart(home):
    def folder(chosen, **properties):
        return plan_of(embedder(plugin_config={"CACHE_DIR": chosen, **properties})).properties["CACHE_DIR"]

    one, other = (Path(folder("mine", KV_CACHE_PRECISION=precision)) for precision in ("f16", "i8"))
    assert one != other and one.parent == other.parent == Path("mine")
    assert folder("") == ""


def test_a_cache_that_cannot_be_written_or_would_fill_the_disk_is_not_used(home, monkeypatch):
    def why_not():
        plan = plan_of(embedder())
        assert "CACHE_DIR" not in plan.properties
        return plan.decisions[-1].reason

    home.parent.write_text("a file")
    assert "is not a writable folder" in why_not()
    home.parent.unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**30))
    assert "nearly full" in why_not()
    monkeypatch.setattr(compile_cache, "LIMIT", 1000)
    assert "limit" in why_not()


def test_the_least_recently_used_models_make_room(home, monkeypatch, tmp_path):
    monkeypatch.setattr(compile_cache, "LIMIT", 350)
    for used, name in enumerate("abc"):
        (home / name).mkdir(parents=True)
        (home / name / "model.blob").write_bytes(bytes(100))
        os.utime(home / name, (used, used))
    compile_cache.make_room(home / "a", 100)
    compile_cache.make_room(tmp_path / "the user's own", 350)
    assert sorted(each.name for each in home.iterdir()) == ["a", "b", "c"]
    compile_cache.make_room(home / "d", 100)
    assert sorted(each.name for each in home.iterdir()) == ["a", "c", "d"]
    (home / "d/kernels").write_bytes(bytes(351))
    compile_cache.make_room(home / "d", 100)
    assert sorted(file.parent.name for file in home.glob("*/*")) == ["a", "c"]
