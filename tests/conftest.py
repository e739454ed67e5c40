import pytest
from hypothesis import settings

import ovms_py  # noqa: F401  (turns telemetry off before any test imports OpenVINO)
from tests.support.models import pulled
from tests.support.server import serve_model

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def small_model():
    return pulled("small")


@pytest.fixture(scope="session")
def batching_server(small_model):
    with serve_model(small_model, "--metrics_enable") as server:
        yield server


@pytest.fixture(scope="session")
def stateful_server(small_model):
    with serve_model(small_model, "--metrics_enable", "--pipeline_type", "LM") as server:
        yield server


@pytest.fixture(scope="session", params=["batching", "stateful"])
def small_server(request):
    """SmolLM2-135M on each back end."""
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture(scope="session")
def large_server():
    """SmolLM2-1.7B, the smallest model at hand that calls tools unaided."""
    with serve_model(pulled("default")) as server:
        yield server
