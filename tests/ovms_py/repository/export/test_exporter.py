"""Setting the exporter up with the real pip, from made-up wheels. `scripts/check wheel` does it with the real ones."""

import importlib.metadata
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovms_py.packages import installer
from ovms_py.progress import Cancelled, watching
from ovms_py.repository.export.conversion import Bounds
from ovms_py.repository.export.environment import exporter, releases
from ovms_py.repository.export.stages import environment_with
from tests.support.wheels import use_index

pytestmark = pytest.mark.slow

FOR_GPUS = ("cuda-toolkit[cublas,cudart]", "nvidia-cudnn-cu13", "triton")
NEEDS_CUBLAS = """
import os, sys
if not (os.path.exists(__path__[0] + "/lib/libcublas.so.13") and sys.getdlopenflags() == os.RTLD_LAZY):
    raise ImportError("libcublas.so.13: cannot open shared object file: No such file or directory")
"""


@pytest.fixture(autouse=True)
def add_wheel(tmp_path, monkeypatch):
    """The index has none of the packages that must not be fetched."""
    monkeypatch.setattr(exporter, "_is_installed", lambda: False)
    add = use_index(tmp_path, monkeypatch)
    add("optimum_intel", "2.4.0", "torch", "torchvision", "openvino", "openvino-tokenizers", "tokenizers")
    for name, version in {"peft": "0.22", "mistral_common": "1.13", "transformers": "5.5", "sympy": "1.0"}.items():
        add(name, version)
    for name, version in [("tokenizers", "0.99"), ("tokenizers", "1.0"), ("transformers", "5.6")]:
        add(name, version)
    return add


def installed():
    packages = importlib.metadata.distributions(path=[str(exporter.cached_packages())])
    return {package.name: package.version for package in packages}


def output_of(code):
    return subprocess.check_output([sys.executable, "-c", code], env=environment_with(None), text=True).strip()


def test_racing_pulls_set_up_one_exporter_with_the_build_for_cpus(add_wheel, caplog):
    add_wheel("torch", "2.14.1", *FOR_GPUS)
    for version in ("2.12.0+cpu", "2.13.0+cpu", "2.15.0+cpu"):
        add_wheel("torch", version, "sympy", "optree; extra == 'optree'")
    with caplog.at_level(logging.INFO, "ovms_py"), ThreadPoolExecutor() as pool:
        list(pool.map(exporter.provide, "ab"))
    assert caplog.text.count("to download") == 1
    others = {"optimum_intel": "2.4.0", "peft": "0.22", "mistral_common": "1.13", "sympy": "1.0"}
    assert installed() == {"torch": "2.13.0+cpu", "transformers": "5.5", "tokenizers": "0.99", **others}
    assert output_of("import torch; print(torch.made_up)") == "2.13.0+cpu"
    with installer.forbidden():
        exporter.provide("c")
        assert releases.provide("c", Bounds("5.5", "5.5")) is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such a build")
def test_on_fedora_a_cuda_build_comes_without_the_libraries_that_it_does_not_call(add_wheel, tmp_path, monkeypatch):
    """That system's Python installs compiled packages into lib64, and the others into lib."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.platlibdir = 'lib64'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(sys, "platlibdir", "lib64")
    files = {"__init__.py": NEEDS_CUBLAS, "lib/libtorch_global_deps.so": ""}
    add_wheel("torch", "2.14.1", *FOR_GPUS, files=files, is_pure=False)
    parts = ("nvidia-cublas; extra == 'cublas'", "nvidia-cuda-runtime; extra == 'cudart'")
    add_wheel("cuda_toolkit", "13", *parts, extras=("cublas", "cudart"))
    add_wheel("nvidia_cuda_runtime", "13")
    exporter.provide("m")
    assert "nvidia_cuda_runtime" in installed()
    assert output_of("import os, torch; print(os.environ['CUDA_VISIBLE_DEVICES'])") == "-1"


def test_a_pytorch_that_cannot_start_is_not_kept(add_wheel, tmp_path):
    add_wheel("torch", "2.14.1", files={"__init__.py": "raise OSError('no C++ runtime')"})
    with pytest.raises(installer.NotInstalled, match=r"(?s)no C\+\+ runtime.*ovms-py\[export\]"):
        exporter.provide("m")
    assert not (tmp_path / "my cache").exists()


def test_the_size_is_told_first_and_a_cancelled_set_up_leaves_nothing(add_wheel, tmp_path, caplog):
    def cancel(progress):
        if progress.activity == "installing PyTorch":
            raise Cancelled

    add_wheel("torch", "2.13.0+cpu")
    with caplog.at_level(logging.INFO, "ovms_py"), watching(cancel), pytest.raises(Cancelled):
        exporter.provide("m")
    assert "MB to download" in caplog.text
    assert not (tmp_path / "my cache").exists()
