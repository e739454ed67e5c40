import shutil
from types import SimpleNamespace

import pytest

from ovms_py.engine.genai import cache, devices
from ovms_py.engine.genai.model_files import check_model_files
from ovms_py.errors import SetupError
from ovms_py.settings import SchedulerSettings
from scripts.support import playback


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(playback.build({"greeting": "Hello."}).folder, tmp_path / "model")


@pytest.mark.parametrize("name", ["openvino_model.bin", "openvino_model.xml", "openvino_tokenizer.bin"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    check_model_files(folder, needs_detokenizer=True)
    (folder / name).write_bytes((folder / name).read_bytes()[:-200])
    with pytest.raises(SetupError, match=f"{name} is truncated"):
        check_model_files(folder, needs_detokenizer=True)
    (folder / name).unlink()
    with pytest.raises(SetupError, match=f"{name} is missing"):
        check_model_files(folder, needs_detokenizer=True)


@pytest.fixture
def machine(monkeypatch):
    """Devices that are not at hand, each with its free memory if it is a discrete GPU."""

    def pretend(present):
        monkeypatch.setattr(devices.openvino, "Core", lambda: SimpleNamespace(available_devices=list(present)))
        monkeypatch.setattr(devices, "free_memory", present.get)

    return pretend


@pytest.mark.parametrize(
    ("present", "chosen"),
    [
        ({"CPU": None, "NPU": None}, "CPU"),
        ({"CPU": None, "GPU": None, "NPU": None}, "GPU"),
        ({"CPU": None, "GPU.0": None, "GPU.1": 8, "GPU.2": 16}, "GPU.2"),
    ],
)
def test_the_default_device(machine, present, chosen):
    machine(present)
    assert devices.choose(None) == chosen


@pytest.mark.parametrize("name", ["GPU", "gpu.1", "AUTO", "AUTO:GPU,CPU", "HETERO:GPU.1,CPU"])
def test_present_devices_are_accepted(machine, name):
    machine({"CPU": None, "GPU.0": None, "GPU.1": 8})
    assert devices.choose(name) == name.upper()


@pytest.mark.parametrize("name", ["GPU.7", "HETERO:GPU.7,CPU", "TPU"])
def test_a_missing_device_lists_those_present(name):
    with pytest.raises(SetupError, match=r"(GPU\.7|TPU) is not present\. OpenVINO sees: CPU"):
        devices.choose(name)


def test_the_cache_follows_the_context_until_memory_runs_short(small_model, monkeypatch):
    monkeypatch.setattr(cache, "_free_host_memory", lambda: 2**34)
    assert cache.size_cache(small_model, "CPU", 8192, None, SchedulerSettings()).tokens == 4 * 8192
    monkeypatch.setattr(cache, "_free_host_memory", lambda: 2**29)
    bytes_per_token = 30 * 3 * 64 * 2 * 2  # layers, heads, head size, key and value, f16
    assert (
        2**27 < cache.size_cache(small_model, "CPU", 8192, "f16", SchedulerSettings()).tokens * bytes_per_token < 2**28
    )
