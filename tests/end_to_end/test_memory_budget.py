"""Several models on a machine that is short of memory."""

import json
import os
import shutil

import pytest

from scripts.support.launcher import serve
from scripts.support.processes import clean_environment
from tests.support.miniatures import miniature

pytestmark = pytest.mark.slow

FREE = 1200 * 2**20
TOKEN_BYTES = 2 * 2 * 2 * 16 * 2  # keys and values, in two layers of two heads of 16, at 16 bits
SMALL_MACHINE = f"""
import psutil
machine = psutil.virtual_memory()._replace(available={FREE})
psutil.virtual_memory = lambda: machine
"""


def cache_tokens(server):
    """A model whose context is longer than its cache reports the cache."""
    return [model["context_length"] for model in server.http.get("/v1/status").json()["models"]]


def test_the_caches_of_three_models_fit_together_and_a_reload_keeps_their_sizes(tmp_path):
    for name in "abc":
        config = (
            shutil.copytree(miniature("llama"), tmp_path / name, ignore=shutil.ignore_patterns(".*")) / "config.json"
        )
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 10**8}))
    listed = {"model_config_list": [{"config": {"name": name}} for name in "abc"]}
    (tmp_path / "config.json").write_text(json.dumps(listed))
    (tmp_path / "sitecustomize.py").write_text(SMALL_MACHINE)
    environment = clean_environment()
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), environment.get("PYTHONPATH", "")])

    with serve("--config_path", tmp_path, "--file_system_poll_wait_seconds", 0, env=environment) as server:
        sizes = cache_tokens(server)
        workers = sum(model["memory_bytes"] for model in server.http.get("/v1/status").json()["models"])
        assert FREE / 4 < sum(sizes) * TOKEN_BYTES < FREE - workers
        assert max(sizes) < 1.01 * min(sizes)

        (tmp_path / "b" / "generation_config.json").write_text('{"top_k": 5}')
        server.http.post("/v1/config/reload")
        assert len(server.workers("b")) == 2
        assert cache_tokens(server)[1] >= 0.999 * sizes[1]
