import gc
import json
import os

import pytest
from hypothesis import settings

import ovms_py  # noqa: F401  (turns telemetry off before any test imports OpenVINO)
from scripts.support.launcher import serve_model
from scripts.support.tested_models import EXACT, pulled

settings.register_profile(
    "repeatable", derandomize="FUZZ_EXAMPLES" not in os.environ, deadline=None, database=None, print_blob=True
)
settings.load_profile("repeatable")

SAME_ON_ANY_CPU = ("--plugin_config", json.dumps(EXACT))

gc.set_threshold(50_000)  # with PyTorch and the SDKs imported, collecting would take a quarter of this process's time


@pytest.fixture(scope="module", autouse=True)
def collected_after_each_file():
    """This frees a file's engines. What remains is mostly modules, which no later collection need walk."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def small_model():
    return pulled("small")


@pytest.fixture(scope="session")
def batching_server(small_model):
    with serve_model(small_model, *SAME_ON_ANY_CPU, "--metrics_enable") as server:
        yield server


@pytest.fixture(scope="session")
def stateful_server(small_model):
    with serve_model(small_model, *SAME_ON_ANY_CPU, "--metrics_enable", "--pipeline_type", "LM") as server:
        yield server


@pytest.fixture(scope="session", params=["batching", "stateful"])
def small_server(request):
    """SmolLM2-135M on each back end."""
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture(scope="session")
def large_server():
    """SmolLM2-1.7B, the smallest model at hand that calls tools unaided. It keeps the defaults that users get."""
    with serve_model(pulled("default")) as server:
        yield server
