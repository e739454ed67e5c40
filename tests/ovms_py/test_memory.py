import json
from pathlib import Path

import pytest

from ovms_py import memory
from ovms_py.engine.protocol import Limits
from ovms_py.kinds import SPEECH_TO_TEXT
from ovms_py.memory import WORKER_BYTES, Memory
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import weights_size
from ovms_py.serving import budget
from ovms_py.settings import ModelSettings, SchedulerSettings, ServerSettings

MB, GB = 2**20, 2**30


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        pytest.param("0::/", {"memory.max": 900 * MB}, id="a container"),
        pytest.param("0::/system.slice/a.service", {"system.slice/a.service/memory.max": 900 * MB}, id="MemoryMax"),
        pytest.param("0::/system.slice/a.service", {"system.slice/a.service/memory.high": 900 * MB}, id="MemoryHigh"),
        pytest.param("0::/a.slice/b", {"a.slice/b/memory.max": "max", "a.slice/memory.max": 900 * MB}, id="a slice"),
        pytest.param("5:cpu:/\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": 900 * MB}, id="cgroup v1"),
    ],
)
def test_a_cgroup_limits_the_memory(monkeypatch, tmp_path, membership, files):
    (tmp_path / "own").write_text(membership + "\n")
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
        (tmp_path / name).with_name("memory.stat").write_text(f"anon {800 * MB}\ntotal_rss {800 * MB}\nfile {MB}\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.host_memory() == Memory(900 * MB, 100 * MB)


def test_every_part_of_a_gguf_file_is_counted(tmp_path):
    for name in ("a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "b.gguf"):
        (tmp_path / name).write_bytes(b"12345")
    assert weights_size(tmp_path / "a-00001-of-00002.gguf") == 10


@pytest.mark.parametrize(("layers", "weights", "taken"), [(4, 777, 1223), (32, 1477, 2558)], ids=["turbo", "large-v3"])
def test_a_large_whisper_counts_as_much_as_it_was_measured_to_take(monkeypatch, tmp_path, layers, weights, taken):
    """In MB, without mapped files."""
    (tmp_path / "config.json").write_text(json.dumps({"decoder_layers": layers, "d_model": 1280}))
    monkeypatch.setattr(ModelFolder, "weights_bytes", weights * MB)
    claim = budget._claim(ModelSettings("whisper", tmp_path, SPEECH_TO_TEXT))
    assert taken < (WORKER_BYTES + claim.fixed) / MB < 1.5 * taken


class Machine:
    """It has 16 GB, and each model takes 2 with its process."""

    WEIGHTS = 2 * GB - WORKER_BYTES

    def __init__(self, monkeypatch, names, **server):
        monkeypatch.setattr(ModelFolder, "weights_bytes", self.WEIGHTS)
        monkeypatch.setattr(budget, "host_memory", lambda: Memory(16 * GB, 16 * GB))
        self.budget = budget.MemoryBudget(ServerSettings(**server))
        self.budget.listed = [ModelSettings(name, Path(name)) for name in names]

    def load(self, name, gpu=None, **scheduler):
        """The size of its cache, in GB."""
        model, worker = ModelSettings(name, Path(name), scheduler=SchedulerSettings(**scheduler)), object()
        size = self.budget.reserve(worker, model).cache_bytes(self.WEIGHTS, gpu)
        self.budget.record_size(worker, Limits("", "batching", cache_bytes=int(size), gpu_bytes=gpu or 0))
        return round(size / GB, 2)


@pytest.mark.parametrize(
    ("listed", "server", "loaded", "sizes"),
    [
        pytest.param("a", {}, "aa", [7, 7], id="alone, and reloaded"),
        pytest.param("abc", {}, "abcb", [2.5] * 4, id="three, and one reloaded"),
        pytest.param("a", {}, "ab", [7, 2.5], id="one that is added later"),
        pytest.param("abc", {"load_on_demand": True}, "cab", [2.5] * 3, id="on demand"),
        pytest.param("abcdefghij", {"load_on_demand": True, "max_loaded_models": 2}, "ab", [4, 4], id="two at most"),
    ],
)
def test_models_share_one_budget(monkeypatch, listed, server, loaded, sizes):
    machine = Machine(monkeypatch, listed, **server)
    assert [machine.load(name) for name in loaded] == sizes


def test_a_cache_of_a_given_size_leaves_less_for_the_others(monkeypatch):
    machine = Machine(monkeypatch, "ab")
    machine.load("a", cache_size=8)
    assert machine.load("b") == 2


def test_models_on_a_discrete_gpu_share_its_memory_and_not_the_machines(monkeypatch):
    machine = Machine(monkeypatch, "ab")
    gpu = 6 * GB + 2 * machine.WEIGHTS
    assert [machine.load("a", gpu), machine.load("b", gpu), machine.load("c")] == [2, 2, 7]
